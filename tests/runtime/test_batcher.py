import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ilc
from tests.building import assert_same, compiled, f32, i64, reference, resized_feeds


def watched(model):
    """The shapes of its calls' first inputs."""
    calls, run = [], model.run
    model.run = lambda feeds: calls.append(next(iter(feeds.values())).shape) or run(feeds)
    return calls


def together(batcher, requests):
    """All are queued before any is run."""

    async def main():
        return await asyncio.gather(*map(batcher.run_async, requests), return_exceptions=True)

    return asyncio.run(main())


@pytest.mark.parametrize("target", ["cpu", "ort-cpu"])
def test_threads_get_their_own_answers(encoder, target):
    model, g = ilc.load(encoder.paths[target]), encoder.g
    requests = [resized_feeds(g, batch=1 + n % 4, length=5 + n % 3) for n in range(1, 300)]
    with ilc.Batcher(model, max_batch=8, max_wait_ms=5) as batcher, ThreadPoolExecutor(32) as callers:
        calls = watched(model)
        found = list(callers.map(batcher.run, requests))
    assert 3 < max(shape[0] for shape in calls) <= 8
    for feeds, outputs in zip(requests, found, strict=True):
        assert_same(outputs, model.run(feeds))


def test_a_lone_caller_runs_at_once_and_those_who_come_meanwhile_are_joined(encoder):
    model, entered, released = ilc.load(encoder.path), threading.Event(), threading.Event()
    requests = [resized_feeds(encoder.g, batch=1, length=5) for _ in range(5)]
    with ilc.Batcher(model) as batcher, ThreadPoolExecutor(1, "caller") as caller:
        calls, run = [], model.run

        def held(feeds):
            calls.append((threading.current_thread().name, len(feeds["ids"])))
            entered.set()
            released.wait()
            return run(feeds)

        async def others():
            tasks = [asyncio.create_task(batcher.run_async(feeds)) for feeds in requests[1:]]
            await asyncio.sleep(0)
            released.set()
            return await asyncio.gather(*tasks)

        model.run = held
        first = caller.submit(batcher.run, requests[0])
        assert entered.wait(60)
        found = [*asyncio.run(others()), first.result()]
    assert calls[:2] == [("caller_0", 1), ("ilc-batcher", 4)]
    for feeds, outputs in zip([*requests[1:], requests[0]], found, strict=True):
        assert_same(outputs, run(feeds))


def test_callers_who_come_and_go_get_their_own_answers(encoder):
    model = ilc.load(encoder.path)
    requests = [resized_feeds(encoder.g, batch=1 + n % 2, length=5) for n in range(600)]
    with ilc.Batcher(model, max_batch=6) as batcher:
        with pytest.raises(ilc.InputError, match="missing input"):
            batcher.run({})
        for count in (1, 16, 2, 1):
            with ThreadPoolExecutor(count) as callers:
                for feeds, outputs in zip(requests, callers.map(batcher.run, requests), strict=True):
                    np.testing.assert_allclose(outputs["y"], model.run(feeds)["y"], 1e-5, 1e-6)


def test_copies_of_one_request_are_not_run_twice_for_ever(encoder):
    model = ilc.load(encoder.path)
    with ilc.Batcher(model, max_batch=4, max_wait_ms=60_000) as batcher:
        together(batcher, [encoder.feeds] * 4)
        calls = watched(model)
        together(batcher, [encoder.feeds] * 4)
    assert calls == [(4, 7)] * 2


@pytest.mark.parametrize("target", ["cpu", "ort-cpu"])
def test_large_and_small_calls_at_once_while_arenas_come_and_go(g, target):
    x = g.input("x", g.rand(1, 8), ["batch", 8])
    g.output(g.MatMul(g.Relu(g.MatMul(x, g.rand(8, 1024))), g.rand(1024, 8), out="y"))
    model, rows = compiled(g, target), g.rand(12_000, 8)
    wanted = reference(g.model(), {"x": rows})["y"]
    sizes = g.rng.choice([1, 5_000, 12_000], 40)
    with ThreadPoolExecutor(4) as callers:
        for size, found in zip(sizes, callers.map(lambda n: model.run({"x": rows[:n]}), sizes), strict=True):
            np.testing.assert_allclose(found["y"], wanted[:size], 1e-4, 1e-3)


def test_batches_are_of_one_shape_and_a_bad_request_fails_alone(encoder):
    model = ilc.load(encoder.path)
    with ilc.Batcher(model, max_batch=4, max_wait_ms=60_000) as batcher:
        requests = [resized_feeds(encoder.g, batch=1, length=5 + n % 2) for n in range(8)]
        together(batcher, requests)  # the first two batches also run one by one
        calls = watched(model)
        together(batcher, [*requests, resized_feeds(encoder.g, batch=9, length=2)])
        assert sorted(calls) == [(4, 5), (4, 6), (9, 2)]
        requests[2]["ids"][0, 0] = 1000
        found = together(batcher, [*requests, {"ids": 1}])
    assert [n for n, each in enumerate(found) if isinstance(each, ilc.Error)] == [2, 8]
    assert "out of range" in str(found[2]) and "missing input 'gain'" in str(found[8])
    assert_same(found[4], reference(encoder.g.model(), requests[4]))


def test_the_queue_is_bounded_and_closing_finishes_it(encoder):
    model = ilc.load(encoder.path)
    batcher = ilc.Batcher(model, max_wait_ms=60_000, max_queue=3)
    calls = watched(model)

    async def main():
        tasks = [asyncio.create_task(batcher.run_async(encoder.feeds)) for _ in range(3)]
        await asyncio.sleep(0)
        with pytest.raises(ilc.QueueFullError, match="3 requests are waiting"):
            batcher.run(encoder.feeds)
        tasks.pop().cancel()
        await asyncio.sleep(0.01)
        batcher.close()
        return await asyncio.gather(*tasks)

    for outputs in asyncio.run(main()):
        assert_same(outputs, encoder.expected)
    assert calls[0] == (4, 7) and not any(each.name == "ilc-batcher" for each in threading.enumerate())
    with pytest.raises(ilc.Error, match="closed"):
        batcher.run(encoder.feeds)
    assert_same(model.run(encoder.feeds), encoder.expected)


def test_inputs_with_no_batch_axis_must_be_equal_to_be_joined(g):
    g.output(g.Mul(g.given(g.rand(1, 3), ["batch", 3]), g.given(f32(2))))
    with ilc.Batcher(compiled(g), max_batch=2, max_wait_ms=60_000) as batcher:
        found = together(batcher, [{"x0": f32([[1, 2, 3]]), "x1": f32(n % 2)} for n in range(4)])
    assert [next(iter(each.values())).sum() for each in found] == [0, 6, 0, 6]


@pytest.mark.parametrize(
    ("build", "dims", "cause"),
    [
        (lambda g, x: g.Relu(x), [2, 4], "no input has a dynamic first axis"),
        (lambda g, x: g.Transpose(x), ["batch", 4], "first wherever it appears"),
        (lambda g, x: g.ReduceMax(x, axes=[0], keepdims=0), ["batch", 4], "does not start with the batch"),
        (lambda g, x: g.Concat(x, x, axis=0), ["batch", 4], "a row for each row"),
        (lambda g, x: g.Softmax(x, axis=0), ["batch", 4], "changes with the other rows"),
        (lambda g, x: g.CumSum(x, i64(0)), ["batch", 4], "changes with the other rows"),
        (lambda g, x: g.Div(x, g.Max(g.ReduceMax(g.Abs(x)), f32(50))), ["batch", 4], "changes with the other rows"),
        (lambda g, x: g.Div(x, g.Cast(g.Size(x), to=1)), ["batch", 4], "the size of the batch"),
    ],
)
def test_a_model_whose_rows_meet_is_refused(g, build, dims, cause):
    g.output(build(g, g.given(g.rand(2, 4), dims)))
    with pytest.raises(ilc.Error, match=f"no independent batch dimension.*{cause}"):
        ilc.Batcher(compiled(g, "ort-cpu"))


def test_integers_are_tried_as_widely_as_the_model_takes_them(g):
    table = g.rand(50, 4)
    table[:2] /= 10
    codes, scale, zero = g.DynamicQuantizeLinear(g.Gather(table, g.given(i64([[1]]), ["batch", "n"])), out=[*"csz"])
    g.output(g.DequantizeLinear(codes, scale, zero))
    with pytest.raises(ilc.Error, match="changes with the other rows"):
        ilc.Batcher(compiled(g, "ort-cpu"))


@pytest.mark.parametrize("is_table", [True, False])
def test_a_first_axis_of_another_name_is_the_batch_only_if_it_must_be_equal(g, is_table):
    x, t = (g.given(f32([[1]]), [name, 1]) for name in "NM")
    joined = g.MatMul(x, g.Transpose(t)) if is_table else g.Concat(x, g.Mul(t, f32(1.5)), axis=1)
    g.output(g.ReduceMax(joined, axes=[1], out="y"))
    with ilc.Batcher(model := compiled(g, "ort-cpu"), 2, 20) as batcher:
        calls = watched(model)
        found = together(batcher, [{x: f32([[1]]), t: f32([[n]])} for n in (2, 8)])
    assert [each["y"].item() for each in found] == ([2, 8] if is_table else [3, 12])
    assert calls[0] == ((1, 1) if is_table else (2, 1))


def test_a_mask_that_may_have_rows_to_spare_is_still_batched(g):
    x, mask = (g.given(f32([[1]]), [name, 1]) for name in "NM")
    rows = g.Range(i64(0), g.Gather(g.Shape(x), i64(0)), i64(1))
    g.output(g.Add(x, g.Gather(mask, rows), out="y"))
    with ilc.Batcher(model := compiled(g), 2, 20) as batcher:
        calls = watched(model)
        found = together(batcher, [{x: f32([[1]]), mask: f32([[n]])} for n in (2, 8)])
    assert [each["y"].item() for each in found] == [3, 9] and calls[0] == (2, 1)


def test_rows_that_meet_only_on_real_inputs_are_still_answered_alone(g):
    x = g.given(i64([[1]]), ["batch", 1])
    g.output(g.Add(x, g.Div(g.ReduceMax(x), i64(10_000))))
    with ilc.Batcher(compiled(g), 2, 60_000) as batcher, pytest.warns(UserWarning, match="now runs alone"):
        found = together(batcher, [{x: i64([[n]])} for n in (1, 1, 1, 1, 1, 1, 1, 50_000, 2, 70_000)])
    assert [next(iter(each.values())).item() for each in found[-4:]] == [1, 50_005, 2, 70_007]


@pytest.mark.posix
def test_a_forked_child_can_use_the_batcher(encoder):
    with ilc.Batcher(ilc.load(encoder.path, 2)) as batcher:
        y = batcher.run(encoder.feeds)["y"]
        if not (child := os.fork()):
            os._exit(not np.array_equal(batcher.run(encoder.feeds)["y"], y))
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("settings", [{"max_batch": 0}, {"max_wait_ms": -1}, {"max_queue": 1.5}])
def test_wrong_settings(encoder, settings):
    with pytest.raises(ilc.Error, match=next(iter(settings))):
        ilc.Batcher(ilc.load(encoder.path), **settings)
