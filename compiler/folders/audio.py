"""What a folder says of sound: a feature extractor, the alphabet of a CTC model, or a voice's sample rate."""

from collections.abc import Mapping
from typing import Any

from ilc.folders.locate import CONFIG, TOKENIZER_CONFIG, VOCABULARY, VOICE
from ilc.folders.settings import Reading, Settings, class_of, listed, preprocessor_of, token_of

_LOG_MEL = {"feature_size": "mels", "n_fft": "fft", "hop_length": "hop", "chunk_length": "seconds"}
# They follow from the others, or apply only to padding, which is never given to the model.
_BESIDE_THE_POINT = {"feature_extractor_type", "processor_class", "mel_filters", "n_samples", "nb_max_frames"}
_BESIDE_THE_POINT |= {"return_attention_mask", "padding_side", "sampling_rate", "transformers_version"}
_SCALES = ("noise_scale", "length_scale", "noise_w")  # in the order of Piper's input


def audio_settings(
    reading: Reading, given: Mapping[str, Any] | None, is_decoder: bool = False
) -> Mapping[str, Any] | None:
    if VOICE in reading.folder.beside:
        with reading.of(VOICE) as voice:
            return reading.merged(VOICE, {"sample_rate": voice["audio"]["sample_rate"]}, given)
    file, config = preprocessor_of(reading, "feature_extractor")
    if "sampling_rate" not in config:
        rate = reading.folder.read(CONFIG).get("sampling_rate")
        return reading.merged(CONFIG, {"sample_rate": rate}, given) if rate else given
    if not (is_decoder or reading.inputs.keys() & {"input_values", "input_features"}) and len(reading.inputs) > 1:
        return given  # such as a decoder with no cache, beside a speech encoder
    kind, own, known = class_of(config), {"sample_rate": config["sampling_rate"]}, set(_BESIDE_THE_POINT)
    if kind == "Whisper":
        own |= {"features": "log-mel"} | {name: config[key] for key, name in _LOG_MEL.items() if key in config}
        known |= _LOG_MEL.keys()
    elif kind in ("", "Wav2Vec2") and config.get("feature_size", 1) == 1:
        own["features"] = "normalized" if config.get("do_normalize", True) else "waveform"
        known |= {"feature_size", "do_normalize", "padding_value"}
    declined = listed(config, (key for key in config.keys() - known if config[key]))
    if declined or "features" not in own:
        setting = ", ".join(declined) if "features" in own else f"the feature extractor {kind or 'with no name'}"
        is_given = "features" in (given or {})
        reading.decline(file, setting, "--audio stands in for it" if is_given else "the artifact takes only features")
        own.pop("features", None)
    return reading.merged(file, own, given)


def voice_inputs(reading: Reading) -> Settings:
    """For a Piper voice, the values of the inputs that go with its phoneme ids."""
    if VOICE not in reading.folder.beside or not {"input", "input_lengths", "scales"} <= reading.inputs.keys():
        return {}
    with reading.of(VOICE) as voice:
        values: Settings = {"scales": [float(voice["inference"][name]) for name in _SCALES]}
    values |= {"sid": [0]} if "sid" in reading.inputs else {}
    reading.take(VOICE, "scales", *["speaker 0"] * ("sid" in values))
    return {"ids": {"input": "input", "length": "input_lengths", "values": values}}


def ctc_alphabet(reading: Reading) -> Settings:
    """What each class of a CTC model writes. The blank is the padding token."""
    is_ctc = "ForCTC" in str(reading.folder.read(CONFIG).get("architectures"))
    if not (is_ctc and "logits" in reading.outputs and VOCABULARY in reading.folder.beside):
        return {}
    with reading.of(TOKENIZER_CONFIG) as config:
        blank, space = (token_of(config, *each) for each in (("pad_token", "<pad>"), ("word_delimiter_token", "|")))
        added = {int(n): each["content"] for n, each in config.get("added_tokens_decoder", {}).items()}
    with reading.of(VOCABULARY) as vocabulary:
        if any(isinstance(each, dict) for each in vocabulary.values()):
            reading.decline(VOCABULARY, "an alphabet for each language", "`ilc run` prints no transcript")
            return {}
        tokens = added | {int(n): token for token, n in vocabulary.items()}
    spelled = {n: "" if x == blank else " " if x == space else x for n, x in sorted(tokens.items())}
    reading.take(VOCABULARY, "CTC alphabet")
    return {"ctc": {str(n): x.lower() if config.get("do_lower_case") else x for n, x in spelled.items()}}
