"""What the makers' own libraries answer. It runs in their environment: `python by_transformers.py NAME ARGUMENT...`."""

import json
import sys
from pathlib import Path

import numpy as np
import soundfile
import transformers
from PIL import Image
from scipy.signal import resample_poly


def embeddings(lines):
    from sentence_transformers import SentenceTransformer

    return (
        SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
        .encode(Path(lines).read_text().splitlines())
        .tolist()
    )


def classes(folder):
    """It first fills the folder with crops of scikit-learn's two photos."""
    from sklearn.datasets import load_sample_images

    random = np.random.default_rng(0)
    for n, photo in enumerate(load_sample_images().images * 6):
        top, left = random.integers(0, 150, 2) * (n > 1)
        Image.fromarray(photo[top:, left:]).save(Path(folder, f"{n}.jpg"), quality=92)
    return transformers.pipeline("image-classification", "microsoft/resnet-50")(f"{folder}/0.jpg")


def transcript(speech, stereo):
    """It first makes a stereo file at 44.1 kHz of the speech."""
    samples, rate = soundfile.read(speech)
    soundfile.write(stereo, resample_poly(samples, 44100, rate)[:, None] * [0.9, 0.5], 44100)
    samples = resample_poly(soundfile.read(stereo)[0].mean(1), 16000, 44100).astype(np.float32)
    return transformers.pipeline("automatic-speech-recognition", "facebook/wav2vec2-base-960h")(samples)["text"]


def log_mel(recordings):
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    np.save("features.npy", extractor(list(np.load(recordings).values()), sampling_rate=16000).input_features)
    extractor.save_pretrained("folder")


def pixels(photo, *kinds):
    """Each processor is given only a size, so that its defaults and its reading of that size count."""
    for kind in kinds:
        size = {"height": 240, "width": 200} if kind == "Siglip" else 240  # which takes no lone size
        config = {"image_processor_type": f"{kind}ImageProcessor", "size": size}
        Path(kind).mkdir()
        Path(kind, "preprocessor_config.json").write_text(json.dumps(config))
        processor = transformers.AutoImageProcessor.from_pretrained(kind, use_fast=False)
        np.save(f"{kind}.npy", processor(Image.open(photo)).pixel_values)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
