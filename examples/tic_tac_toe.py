"""A multi-step text env: tic-tac-toe against a minimax or a random opponent. Run this file to see a game.

    graftrl train grpo --env examples/tic_tac_toe.py:TicTacToe env_kwargs.opponent=random \
        model=HuggingFaceTB/SmolLM2-135M-Instruct max_reply_tokens=12
"""

import functools

import graftrl
from graftrl_text import MultiStepEnv, extractors

LINES = ["012", "345", "678", "036", "147", "258", "048", "246"]
EMPTY = "123456789"


def won(board, mark):
    return any(all(board[int(cell)] == mark for cell in line) for line in LINES)


def free(board):
    return [cell for cell in board if cell in EMPTY]


@functools.cache
def value(board, mark):
    """1, 0 or -1 for the player who has just put `mark`, if both play their best from here."""
    if won(board, mark):
        return 1
    other = "O" if mark == "X" else "X"
    return -max((value(board.replace(cell, other), other) for cell in free(board)), default=0)


class TicTacToe(MultiStepEnv):
    """A win is worth 1, a draw 0.5 and a loss 0. An illegal move costs one of the steps, and nothing else."""

    max_steps = 7
    system_prompt = "You play X in tic-tac-toe. Reply with the number of a free cell."

    def __init__(self, opponent="minimax", **options):
        super().__init__(**options)
        if opponent not in ("minimax", "random"):
            raise graftrl.GraftError(f"The opponent must be minimax or random, not {opponent!r}.")
        self.opponent = opponent

    def begin(self):
        self.board = EMPTY
        return self.picture()

    def respond(self, reply):
        cell = extractors.last_number()(reply)
        if cell not in free(self.board):
            return f"That is not a free cell.\n{self.picture()}", 0, False
        self.board = self.board.replace(cell, "X")
        if won(self.board, "X"):
            return "You win.", 1, True
        if not free(self.board):
            return "It is a draw.", 0.5, True
        self.board = self.board.replace(self.opponents_cell(), "O")
        if won(self.board, "O"):
            return "You lose.", 0, True
        return self.picture(), 0, False

    def opponents_cell(self):
        cells = self.rng.sample(free(self.board), len(free(self.board)))
        if self.opponent == "random":
            return cells[0]
        return max(cells, key=lambda cell: value(self.board.replace(cell, "O"), "O"))

    def picture(self):
        return "\n".join(" ".join(self.board[start : start + 3]) for start in (0, 3, 6))


if __name__ == "__main__":
    env = TicTacToe()
    env.reset(seed=0)
    while not (result := env.step(free(env.board)[0])).done:
        pass
    for message in env.history:
        print(f"{message['role']}:\n{message['content']}")
    print("Reward", result.reward)
