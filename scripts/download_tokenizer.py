"""Downloads a model's tokenizer from the Hugging Face hub. The flags are those of PyTorch's torchtitan."""

import argparse
import filecmp
import shutil
import sys
from pathlib import Path, PurePosixPath

from huggingface_hub import errors, hf_hub_download

from torchtitan.errors import InputError
from torchtitan.tokenizer.loading import are_different_tokenizers, load_tokenizer
from torchtitan.tokenizer.settings import HF, HF_FILES, MODEL_CONFIG
from torchtitan.tokenizer.tiktoken_file import TIKTOKEN


def fetch(repository: str, name: PurePosixPath, token: str | None) -> Path | None:
    """Downloads a file into the hub's own cache. Returns None if the repository has no such file."""
    try:
        return Path(hf_hub_download(repository, str(name), token=token))
    except errors.GatedRepoError:
        fault = "is gated. Ask for access on its page, then pass --hf_token or set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        fault = "does not exist, or is private. Check the name, and pass --hf_token or set HF_TOKEN"
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        # A mirror answers for a missing file without the hub's own error code.
        if isinstance(error.__cause__, errors.HfHubHTTPError) and error.__cause__.response.status_code == 404:
            return None
        fault = "cannot be reached. Check the connection, HF_ENDPOINT and HF_HUB_OFFLINE"
    except errors.EntryNotFoundError:
        return None
    except errors.HfHubHTTPError as error:
        fault = f"cannot be read: {str(error).splitlines()[0]}"
    raise InputError(f"--repo_id {repository} {fault}.")


def download(repository: str, folder: str, target: Path, token: str | None) -> Path:
    """Downloads the tokenizer, in both formats if the repository has both, and returns its folder under `target`."""
    inside = PurePosixPath(folder)
    if inside.is_absolute() or ".." in inside.parts:
        raise InputError(f"--tokenizer_path {folder} should be a folder inside the repository, such as original.")
    found = {name: fetch(repository, inside / name, token) for name in (TIKTOKEN, *HF_FILES)}
    if not (found[TIKTOKEN] or found[HF]):
        lack = f"{repository} has no {inside / TIKTOKEN} or {inside / HF}"
        raise InputError(f"{lack}. Check --repo_id and --tokenizer_path.")
    try:
        check_alone({target / inside / name: cached for name, cached in found.items()}, target)
        (target / inside).mkdir(parents=True, exist_ok=True)
        for name, cached in found.items():
            if cached:
                shutil.copyfile(cached, target / inside / name)
        config = target / inside / MODEL_CONFIG  # only that names the EOS of some, such as GPT-2's
        needs_config = not (config.exists() or load_tokenizer(target / inside).framing_ids)
        if needs_config and (cached := fetch(repository, inside / MODEL_CONFIG, token)):
            shutil.copyfile(cached, config)
    except OSError as error:
        raise InputError(f"Cannot write to --local_dir {target}: {error.strerror}.") from None
    return target / inside


def check_alone(files: dict[Path, Path | None], target: Path) -> None:
    """Refuses a folder that holds another tokenizer, since a job would take one of the two or mix their files."""
    others = [
        place for place, cached in files.items() if place.exists() and not (cached and filecmp.cmp(place, cached))
    ]
    main = next(cached for name in (HF, TIKTOKEN) for place, cached in files.items() if cached and place.name == name)
    for place in (target / HF, target / TIKTOKEN, target / "original" / TIKTOKEN):
        if place not in files and place.exists() and are_different_tokenizers(place, main):
            others.append(place)
    if others:
        raise InputError(
            f"--local_dir {target} already holds another tokenizer's {others[0].relative_to(target)}. Give each "
            "tokenizer a folder of its own."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo_id", "--repo-id", default="meta-llama/Meta-Llama-3.1-8B")
    parser.add_argument("--tokenizer_path", "--tokenizer-path", default="", help="its folder inside the repository")
    parser.add_argument("--hf_token", "--hf-token", help="default: HF_TOKEN, or the saved login")
    parser.add_argument("--local_dir", "--local-dir", type=Path, default=Path("assets/tokenizer"))
    arguments = parser.parse_args()
    try:
        folder = download(arguments.repo_id, arguments.tokenizer_path, arguments.local_dir, arguments.hf_token)
        size = load_tokenizer(folder).vocab_size
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status)
    print(f"Saved a tokenizer of {size:,} tokens. Set model.tokenizer_path to {folder}")


if __name__ == "__main__":
    main()
