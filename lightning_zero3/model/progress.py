"""The progress bar of a long set-up."""

from tqdm import tqdm

DELAY_S = 5.0  # A set-up that is quicker shows nothing.


def progress_bar(description: str, rank: int, total_bytes: int | None = None) -> tqdm:
    return tqdm(
        desc=description, total=total_bytes, unit="B", unit_scale=True, delay=DELAY_S, mininterval=1, disable=rank > 0
    )
