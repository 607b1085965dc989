"""The model of these tests. Running this module fetches it, as the tests have no network."""

from huggingface_hub import snapshot_download


def folder(offline=True):
    patterns = ["*.json", "*.safetensors", "*.txt"]
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return snapshot_download(name, allow_patterns=patterns, local_files_only=offline)


if __name__ == "__main__":
    folder(offline=False)
