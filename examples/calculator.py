"""A multi-step text env with a tool: the model may ask a calculator before it answers. Run this file to see it.

    graftrl train grpo --env examples/calculator.py:Calculator data=examples/calculator.py:questions \
        model=HuggingFaceTB/SmolLM2-135M-Instruct max_reply_tokens=32
"""

import ast
import operator
import random

from graftrl_text import Dataset, MultiStepEnv, extractors, verifiers

OPERATIONS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}
LONGEST = 200


def calculate(expression):
    """Numbers, + - * / and brackets. The text is parsed and never run."""

    def value(node):
        match node:
            case ast.Constant(number) if type(number) in (int, float):
                return number
            case ast.UnaryOp(sign, operand) if type(sign) in OPERATIONS:
                return OPERATIONS[type(sign)](value(operand))
            case ast.BinOp(left, sign, right) if type(sign) in OPERATIONS:
                return OPERATIONS[type(sign)](value(left), value(right))
        raise ValueError

    try:
        if len(expression) <= LONGEST:
            return str(value(ast.parse(expression, mode="eval").body))
    except (SyntaxError, ValueError, ArithmeticError):
        pass
    return "The calculator cannot work that out."


class Calculator(MultiStepEnv):
    """The episode begins with a question of the dataset, and ends with the first answer."""

    max_steps = 4
    system_prompt = (
        "To use the calculator, write <calculate>12 * 34</calculate>. To answer, write <answer>408</answer>."
    )

    def respond(self, reply):
        if (expression := extractors.tag("calculate")(reply)) is not None:
            return calculate(expression), {"correct": 0}, False
        if (answer := extractors.tag("answer")(reply)) is not None:
            return None, {"correct": verifiers.numeric()(answer, self.problem.answer)}, True
        return "Write <calculate>...</calculate> or <answer>...</answer>.", {"correct": 0}, False


def questions():
    rng = random.Random(0)
    pairs = [(rng.randint(100, 999), rng.randint(100, 999)) for _ in range(1000)]
    return [{"question": f"What is {a} * {b}?", "answer": a * b} for a, b in pairs]


if __name__ == "__main__":
    env = Calculator()
    question = env.reset(problem=Dataset(questions)[0]).question
    product = env.step(f"<calculate>{question[8:-1]}</calculate>").observation.question
    result = env.step(f"<answer>{product}</answer>")
    for message in env.history:
        print(f"{message['role']}: {message['content']}")
    print("Reward", result.reward)
