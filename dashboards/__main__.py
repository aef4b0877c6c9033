"""Write each dashboard's JSON."""

from pathlib import Path

from dashboards import fleet, gpu, node, workloads
from dashboards.board import Board

FOLDER = Path(__file__).parent
BOARDS: tuple[Board, ...] = (fleet.BOARD, node.BOARD, gpu.BOARD, workloads.BOARD)


def main() -> None:
    for board in BOARDS:
        (FOLDER / f"{board.name}.json").write_text(board.to_json(), encoding="utf-8")


if __name__ == "__main__":
    main()
