/* What is no loop nest. Each does one task, and writes to the argument after it. */
#pragma once
#include "job.h"

INLINE void keep(const job *job, i64 task, void *buffer) {}

/* As `scale_each_row` of the quantizer spells it. It also writes the row's scale and zero point to `found`. */
static void quantize_row(const job *job, i64 row, u8 *quants, const f32 *found, const f32 *x, i64 length) {
  f32v low = 0, high = 0, poison = 0; /* NaN and infinity make NaN of the last, and so of the scale */
  x += row * length, quants += row * length;
  FOR_VECTORS(i, 0, length, {
    const f32v v = load_f32(x + i, lanes);
    low = smaller_f32(v, low), high = larger_f32(v, high), poison += v - v;
  })
  low = ACROSS_LANES(smaller_f32, low), high = ACROSS_LANES(larger_f32, high);
  const f32v scale = larger_f32(1e-30f, (high - low) / 255), inverse = 1 / scale, zero = round_f32(-low / scale);
  FOR_VECTORS(i, 0, length, {
    const f32v code = smaller_f32(255, larger_f32(0, load_f32(x + i, lanes) * inverse + zero));
    store_u8(quants + i, CONVERT(nearest_i32(code), u8v), lanes);
  })
  ((f32 *)found)[2 * row] = scale[0] + ACROSS_LANES(add_f32, poison)[0], ((f32 *)found)[2 * row + 1] = zero[0];
}

/* The places of the set flags. */
static void find_set(const job *job, i64 task, i64 *places, const b8 *flags, i64 count) {
  for (i64 i = 0; i < count; i++)
    if (flags[i]) *places++ = i;
}

/* Each item has `width` keys, of which the first that differs decides. */
INLINE int comes_after(const i64 *keys, i64 width, i64 a, i64 b) {
  for (i64 i = 0; i < width; i++)
    if (keys[a * width + i] != keys[b * width + i]) return keys[a * width + i] > keys[b * width + i];
  return a > b;
}

INLINE void sift_down(const i64 *keys, i64 width, i64 *heap, i64 size, i64 at, i64 item) {
  for (i64 child; (child = 2 * at + 1) < size; at = child) {
    child += child + 1 < size && comes_after(keys, width, heap[child + 1], heap[child]);
    if (!comes_after(keys, width, heap[child], item)) break;
    heap[at] = heap[child];
  }
  heap[at] = item;
}

INLINE void make_heap(const i64 *keys, i64 width, i64 *heap, i64 size) {
  for (i64 at = size / 2; at-- > 0;) sift_down(keys, width, heap, size, at, heap[at]);
}

INLINE void sort_heap(const i64 *keys, i64 width, i64 *heap, i64 size) {
  while (size-- > 1) {
    const i64 item = heap[size];
    heap[size] = heap[0];
    sift_down(keys, width, heap, size, 0, item);
  }
}

/* The places of a row's `wanted` least keys, in order, and the earlier of two that are equal first. With `skip`, the
 * largest i64 is no key, and -1 fills what is left. */
static void sort_row(const job *job, i64 row, i64 *places, const i64 *keys, i64 length, i64 wanted, i64 skip) {
  i64 *heap = places + row * wanted, size = 0, next = 0;
  keys += row * length;
  for (; next < length && size < wanted; next++)
    if (!skip || keys[next] != __LONG_LONG_MAX__) heap[size++] = next;
  make_heap(keys, 1, heap, size);
  for (; size && next < length; next++)
    if (keys[next] < keys[heap[0]]) sift_down(keys, 1, heap, size, 0, next);
  for (i64 at = size; at < wanted; at++) heap[at] = -1;
  sort_heap(keys, 1, heap, size);
}

static void sort_slices(const job *job, i64 task, i64 *places, const i64 *keys, i64 length, i64 width) {
  for (i64 i = 0; i < length; i++) places[i] = i;
  make_heap(keys, width, places, length);
  sort_heap(keys, width, places, length);
}

/* One determinant, by Gaussian elimination with partial pivoting. It overwrites the matrix, which is its own copy. */
static void eliminate(const job *job, i64 task, f64 *determinants, const f64 *matrices, i64 side) {
  f64 *a = (f64 *)matrices + task * side * side, product = 1;
  for (i64 k = 0; k < side && product != 0; k++) {
    f64 *row = a + k * side, *best = row;
    for (f64 *other = row + side; other < a + side * side; other += side)
      if (!(__builtin_fabs(other[k]) <= __builtin_fabs(best[k])) && best[k] == best[k]) best = other;
    for (i64 i = k; i < side; i++) {
      const f64 held = row[i];
      row[i] = best[i], best[i] = held;
    }
    product *= best == row ? row[k] : -row[k];
    for (f64 *other = row + side; other < a + side * side; other += side) {
      const f64 factor = other[k] / row[k];
      for (i64 i = k + 1; i < side; i++) other[i] -= factor * row[i];
    }
  }
  determinants[task] = product;
}

/* One row's counts. `edges` is the hash table of ngrams.py, whose number of rows is a power of two. */
static void count_ngrams(const job *job, i64 row, f32 *counts, const i64 *tokens, const i64 *edges, i64 rows, i64 length,
                         i64 width, i64 skips) {
  counts += row * width, tokens += row * length;
  FOR_VECTORS(i, 0, width, { store_f32(counts + i, 0, lanes); })
  for (i64 step = 1; step - 1 <= skips && step <= length; step++)
    for (i64 start = 0; start < length; start++)
      for (i64 at = start, node = 1; at < length; at += step) {
        u64 slot = (tokens[at] + ((u64)node << 32)) * 0x9E3779B97F4A7C15 >> 32;
        const i64 *edge;
        for (; edge = edges + 3 * (slot &= rows - 1), edge[0] && (edge[0] != node || edge[1] != tokens[at]);) slot++;
        if (!edge[0]) break;
        if (edge[2] >= 0 && (step == 1 || at > start)) counts[edge[2]]++;
        node = slot + 2;
      }
}

/* Whether a box overlaps any of `count` others, whose coordinates lie `apart`. Its least two come first. */
INLINE int overlaps(const f32 *box, const f32 *others, i64 count, i64 apart, f32 limit) {
  const f32 area = (box[2] - box[0]) * (box[3] - box[1]);
  FOR_VECTORS(i, 0, count, {
    f32v sides[2], own[2];
    UNROLLED for (int axis = 0; axis < 2; axis++) {
      const f32v low = load_f32(others + axis * apart + i, lanes), high = load_f32(others + (axis + 2) * apart + i, lanes);
      sides[axis] = smaller_f32(box[axis + 2], high) - larger_f32(box[axis], low), own[axis] = high - low;
    }
    const b8v meets = (sides[0] > 0) & (sides[1] > 0) & first_lanes(lanes);
    const f32v shared = sides[0] * sides[1], other = own[0] * own[1];
    if (__builtin_reduce_or(meets) && __builtin_reduce_or(meets & (shared / (area + other - shared) > limit))) return 1;
  })
  return 0;
}

/* For one image and class: the boxes of `order` that overlap no better one that is kept, and then -1. It writes their
 * coordinates to `room`. */
static void suppress_boxes(const job *job, i64 row, i64 *kept, const f32 *room, const i64 *order, const f32 *boxes,
                           const f32 *limit, i64 most, i64 classes, i64 length) {
  i64 count = 0;
  f32 *corners = (f32 *)room + row * most * 4;
  kept += row * most, order += row * length, boxes += row / classes * length * 4;
  for (i64 next = 0; next < length && order[next] >= 0 && count < most; next++) {
    if (!overlaps(boxes + 4 * order[next], corners, count, most, *limit)) {
      for (int i = 0; i < 4; i++) corners[i * most + count] = boxes[4 * order[next] + i];
      kept[count++] = order[next];
    }
    if (next % 1024 == 1023 && !is_wanted(job)) break; /* one class can take seconds */
  }
  while (count < most) kept[count++] = -1;
}

/* Where one axis of a region is sampled for one bin: `count` times, `step` apart. */
typedef struct {
  f32 first, step;
  i64 count;
} samples;

INLINE samples samples_of(f32 start, f32 length, i64 bin, i64 bins, i64 ratio) {
  const f32 each = length / bins, wanted = ratio > 0 ? ratio : each;
  i64 count = wanted > 0 ? (wanted < 4096 ? wanted : 4096) : 0; /* a region far larger than any image stays quick */
  count += count < wanted && count < 4096;
  return (samples){start + bin * each + each / count / 2, each / count, count};
}

/* The two pixels around a position, and the weight of the second. Far outside there are none. */
INLINE int neighbours(f32 at, i64 size, i64 pixels[2], f32 *weight) {
  if (!(at >= -1 && at <= size)) return 0;
  pixels[0] = min(at > 0 ? at : 0, size - 1), pixels[1] = min(pixels[0] + 1, size - 1);
  *weight = at > 0 && pixels[0] < size - 1 ? at - pixels[0] : 0;
  return 1;
}

/* One bin of RoiAlign, NHWC. A region is its corner and its sides, with x first. */
static void pool_region(const job *job, i64 task, f32 *y, const f32 *x, const f32 *regions, const i64 *images, i64 height,
                        i64 width, i64 channels, i64 rows, i64 columns, i64 ratio, i64 takes_peak) {
  const f32 *region = regions + task / (rows * columns) * 4;
  const samples down = samples_of(region[1], region[3], task / columns % rows, rows, ratio);
  const samples across = samples_of(region[0], region[2], task % columns, columns, ratio);
  x += images[task / (rows * columns)] * height * width * channels;
  y += task * channels;
  FOR_VECTORS(c, 0, channels, store_f32(y + c, takes_peak && down.count && across.count ? -__builtin_inff() : 0, lanes);)
  for (i64 i = 0; i < down.count; i++)
    for (i64 j = 0; j < across.count; j++) {
      i64 row[2] = {0}, column[2] = {0};
      f32 v = 0, u = 0;
      const int inside = neighbours(down.first + i * down.step, height, row, &v) &&
                         neighbours(across.first + j * across.step, width, column, &u);
      FOR_VECTORS(c, 0, channels, {
        f32v total = load_f32(y + c, lanes);
        UNROLLED for (int corner = 0; corner < 4; corner++) {
          f32v term = 0;
          if (inside)
            term = load_f32(x + (row[corner / 2] * width + column[corner % 2]) * channels + c, lanes) *
                   ((corner / 2 ? v : 1 - v) * (corner % 2 ? u : 1 - u));
          total = takes_peak ? maximum_f32(total, term) : total + term;
        }
        store_f32(y + c, total, lanes);
      })
    }
  if (!takes_peak) FOR_VECTORS(c, 0, channels, store_f32(y + c, load_f32(y + c, lanes) / (f32)max(down.count * across.count, 1), lanes);)
}
