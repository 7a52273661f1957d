"""Run this strategy and its peers on the same work, and report.

Commands joined by `+` run in turn and pay for importing torch once:

    python -m benchmarks.compare run --size 6.7B --rows floor zero3_offload + check + report --plot steps.svg
"""

import argparse
import sys
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from benchmarks.compare import package, phases, prepare, report
from benchmarks.compare.jobs import CLIP, ONE_RANK_ROWS, OPTIMIZERS, ROWS, SIZES, Job, bytes_of
from benchmarks.compare.phases import read_clip, read_option, read_phase
from benchmarks.compare.running import Runner

_ROOT = Path(__file__).resolve().parents[2]
_ROUTES = [row for row in ROWS if row.startswith("route-")]
_FOR_SEVERAL_RANKS = ["floor", "ddp", "zero3", "zero3_offload", "fsdp2", "fsdp2-gpu"]


def main(words: Sequence[str]) -> int:
    parser = _parser()
    # All is parsed first, so that a slip in the last command does not show only after the first has run.
    parts = [list(part) for is_plus, part in groupby(words, "+".__eq__) if not is_plus] or [[]]
    commands = [parser.parse_args(part) for part in parts]
    try:
        jobs = [_jobs(command) if "rows" in command else [] for command in commands]
    except (TypeError, ValueError) as error:
        parser.error(str(error))

    records = commands[0].records
    runner, succeeded = Runner(records), []
    for command, its_jobs in zip(commands, jobs, strict=True):
        succeeded += [runner.run(job) for job in its_jobs]
        if command.command == "prepare":
            succeeded.append(prepare.compile_ops())
        elif command.command == "report":
            merged = report.read(command.files or [records])
            print(report.markdown(merged, command.against), flush=True)
            if command.plot:
                report.plot(merged, command.plot)
    return 0 if all(succeeded) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compare", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--records", type=Path, default=Path("build/records.jsonl"), help="the file to append to")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("prepare", help="only compile DeepSpeed's ops")

    run = commands.add_parser("run", help="time rows")
    _add_work(run, rows=None, steps=7, clips=[CLIP], learning_rate=1e-5)
    run.add_argument("--precision", choices=["bf16-true", "bf16-mixed", "32-true"], default="bf16-true")
    run.add_argument("--ranks", type=int, default=1, help="on this machine; they share GPUs if there are too few")
    run.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    run.add_argument("--lora", type=_positive, metavar="RANK", help="train adapters on all linear layers alone")
    run.add_argument("--nf4", action="store_true", help="quantize the layers' matrices with bitsandbytes; needs --lora")
    run.add_argument("--loss-chunk", type=_positive, metavar="TOKENS", help="make logits for that many at a time")
    run.add_argument("--sequence", type=_positive, metavar="TOKENS", help="the most in one sequence")
    run.add_argument("--compile", action="store_true", help="each layer, with torch.compile")
    run.add_argument("--trace", nargs="?", const="build/traces", metavar="FOLDER", help="profile a step of each phase")
    run.add_argument("--card", type=bytes_of, metavar="SIZE", help="the most that torch may take of the GPU, as 24GB")

    check = commands.add_parser("check", help="compare our masters with those of torch's AdamW")
    _add_work(check, rows=_ROUTES, steps=2, clips=[CLIP, None], learning_rate=1e-4)
    check.set_defaults(precision="bf16-true", trace=None, compile=False, card=None, ranks=1)
    check.set_defaults(optimizer="adamw", lora=None, nf4=False, loss_chunk=None, sequence=None)

    table = commands.add_parser("report", help="print the tables of any records")
    table.add_argument("files", nargs="*", type=Path, help="to merge; by default, that of --records")
    table.add_argument("--plot", type=Path, help="an SVG or PNG file to write")
    table.add_argument("--against", nargs="+", choices=ROWS, default=["reference", "zero3-cpu"], help="for the losses")
    return parser


def _positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _add_work(
    parser: argparse.ArgumentParser, rows: list[str] | None, steps: int, clips: list[float | None], learning_rate: float
) -> None:
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=rows, metavar="ROW", help=", ".join(ROWS))
    add("--size", choices=SIZES, default="1.1B")
    add("--tokens", nargs="+", default=["4096"], metavar="PHASE", help=phases.HELP)
    add("--steps", type=int, default=steps, help="timed, in each phase")
    add("--warm-up", type=int, default=3, help="steps before those")
    add("--clip", nargs="+", type=read_clip, default=clips, help="limits of the norm, or off; a process each")
    add("--accumulation", type=int, default=1, help="batches in a step")
    add("--learning-rate", type=float, default=learning_rate)
    add("--zero3", nargs="+", type=read_option, default=[], metavar="NAME=VALUE", help="arguments of Zero3Strategy")
    add("--deepspeed", nargs="+", type=read_option, default=[], metavar="NAME=VALUE", help="keys of zero_optimization")
    add("--device", choices=["auto", "cuda", "cpu"], default="auto")
    add("--timeout", type=float, default=600, help="seconds for each process")
    add("--package", default=package.first_on_python_path(), metavar="FOLDER", help="that holds lightning_zero3")
    add("--label", help="shown beside the rows; by default, the name of --package beside ours")


def _jobs(command: argparse.Namespace) -> list[Job]:
    check = command.command == "check"
    size, counts = SIZES[command.size], {"warm_up": command.warm_up, "steps": command.steps}
    size = size._replace(sequence_tokens=command.sequence or size.sequence_tokens)
    by_clip = [tuple(read_phase(t, size, counts | {"clip": clip}) for t in command.tokens) for clip in command.clip]
    first, *later = by_clip[0]
    if first.generate:
        raise ValueError("`generate` runs after training steps, so it cannot be the first phase.")
    rows = command.rows or (_FOR_SEVERAL_RANKS if command.ranks > 1 else list(ROWS))
    if command.ranks < 1 or (command.ranks > 1 and set(rows) & set(ONE_RANK_ROWS)):
        raise ValueError(f"`--ranks` must be at least 1, and just that for {' and '.join(ONE_RANK_ROWS)}.")
    if check and (later or size.masked or any(ROWS[row][0] != "zero3" for row in rows)):
        raise ValueError("`check` takes one phase, a Llama, and only rows of this strategy.")
    if (command.optimizer != "adamw" or command.lora) and not all(map(_takes_any_optimizer, rows)):
        raise ValueError("`--optimizer` and `--lora` need `--rows` of floor, plain, ddp and this strategy's.")
    if size.masked and (command.lora or command.loss_chunk):
        raise ValueError("`--lora` and `--loss-chunk` need a causal language model.")
    if command.nf4 and (not command.lora or size.model_type != "llama"):
        raise ValueError("`--nf4` needs a Llama and `--lora`.")
    if command.card is not None and (command.device == "cpu" or not command.card):
        raise ValueError("`--card` needs a GPU, and a size above 0.")
    folder = Path(command.package).resolve() if command.package else None
    if folder and not package.is_in(folder):
        raise ValueError(f"`--package` must be a folder with {package.NAME} in it, but {folder} has none.")
    copy_name = folder.name if folder and folder != _ROOT else None
    return [
        Job(
            row=row,
            size=command.size,
            phases=its_phases,
            # In bf16-true, plain AdamW has no masters, and so does other mathematics.
            precision="bf16-mixed" if (row, command.precision) == ("plain", "bf16-true") else command.precision,
            accumulation=command.accumulation,
            learning_rate=command.learning_rate,
            device=command.device,
            timeout_s=command.timeout,
            options=dict({"zero3": command.zero3, "deepspeed": command.deepspeed}.get(ROWS[row][0], [])),
            trace=command.trace,
            check=check,
            compile_layers=command.compile,
            card_bytes=command.card,
            package=folder and str(folder),
            label=command.label or (copy_name if ROWS[row][0] == "zero3" else None),
            ranks=command.ranks,
            optimizer=command.optimizer,
            lora_rank=command.lora,
            nf4=command.nf4,
            loss_chunk=command.loss_chunk,
            sequence=command.sequence,
        )
        for its_phases in by_clip
        for row in rows
    ]


def _takes_any_optimizer(row: str) -> bool:
    return ROWS[row][0] in ("plain", "zero3") and row != "reference"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
