"""Have a Piper voice read sentences, as a folder of WAV files. The last holds them all, and lasts over 30 seconds."""

import sys
import wave
from pathlib import Path

from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

SENTENCES = (
    "The train to the coast leaves at half past seven.",
    "She put the kettle on, and opened the window above the sink.",
    "Nobody had told the new librarian where the maps were kept.",
    "A compiler turns a program into instructions that a machine can run.",
    "By the end of October, most of the leaves had fallen.",
    "Please send me the report before the meeting on Thursday.",
    "The bridge was closed for repairs, so we took the ferry instead.",
    "How many people live in the largest city in the country?",
    "He measured the room twice, and the carpet was still too short.",
    "After the storm had passed, the fishermen went down to look at their boats, and found that none was lost.",
)


def main(output: str, repository: str, filename: str) -> None:
    voice = PiperVoice.load(*(hf_hub_download(repository, filename + suffix) for suffix in ("", ".json")))
    Path(output).mkdir()
    for name, text in (*enumerate(SENTENCES), ("all", " ".join(SENTENCES * 2))):
        with wave.open(f"{output}/{name}.wav", "wb") as file:
            voice.synthesize_wav(text, file, SynthesisConfig(noise_scale=0, noise_w_scale=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
