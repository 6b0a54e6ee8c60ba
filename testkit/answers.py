"""Whether two engines gave the same answer. The chaos run and the benchmarks share this."""

TOLERANCE = 1e-3  # of a logprob in float32; wrong KV moves it by far more


def difference(answer, expected):
    """None for a right answer, else what is wrong with it.

    Batching changes rounding, which can break a tie the other way. Then the two tokens have the
    same logprob, and what follows them cannot be compared.
    """
    if not len(answer.tokens) == len(answer.logprobs) == len(expected.tokens) > 0:
        return f"tokens {answer.tokens} with {len(answer.logprobs)} logprobs, not {expected.tokens}"
    rows = zip(answer.tokens, answer.logprobs, expected.tokens, expected.logprobs, strict=True)
    for at, (token, logprob, right_token, right_logprob) in enumerate(rows):
        if not abs(logprob - right_logprob) <= TOLERANCE:
            return f"output {at} is {token} at {logprob}, not {right_token} at {right_logprob}"
        if token != right_token:
            break
    return None
