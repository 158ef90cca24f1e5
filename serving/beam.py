"""Beam search on any back end. Each round asks for every beam's next tokens; the prefix cache holds their past."""

from .engine.detokenizer import Output
from .engine.request import (
    MAX_TOP_LOGPROBS,
    Backend,
    BadRequest,
    Sampling,
    TokenLogprob,
    Update,
    check_number,
    check_request,
    complete,
    text_format,
)

MAX_WIDTH = MAX_TOP_LOGPROBS // 2  # each beam offers twice as many tokens as there are beams


def beam_search(backend: Backend, prompt: list[int], sampling: Sampling, width: int) -> list[Update]:
    """The `width` best outputs by mean log-probability, best first. It ends when that many have finished.

    Of `sampling`, the adapter, lengths and stops apply. The back end must be running nothing else.
    """
    check_number("beam_width", width, int, 1, MAX_WIDTH)
    if sampling.penalizes or sampling.logit_bias or sampling.prompt_logprobs or sampling.max_tokens == 0:
        raise BadRequest("beam_width", "cannot go with penalties, logit_bias, prompt_logprobs or a max_tokens of 0.")
    check_request(backend, prompt, sampling)
    tokenizer, eos_ids = text_format(backend, sampling.adapter)
    logprobs = max(2 * width, sampling.logprobs or 0)
    ask = Sampling(max_tokens=1, temperature=0, logprobs=logprobs, adapter=sampling.adapter)

    def replay(path: list[TokenLogprob]) -> Update:
        output, update = Output(tokenizer, prompt, sampling, eos_ids, backend.max_length), Update(0)
        for step in path:
            output.push(step.token, update)
        if sampling.logprobs is not None:
            update.logprobs = [step._replace(top=step.top[: sampling.logprobs]) for step in path]
        return update

    def total(path: list[TokenLogprob]) -> float:
        return sum(step.logprob for step in path)

    beams: list[list[TokenLogprob]] = [[]]
    finished: list[tuple[float, Update]] = []
    while beams and len(finished) < width:
        results = dict(complete(backend, [(prompt + [step.token for step in path], ask) for path in beams]))
        tops = [results[number].logprobs[0].top for number in range(len(beams))]
        longer = [[*path, TokenLogprob(*each, top)] for path, top in zip(beams, tops, strict=True) for each in top]
        beams = []
        for rank, path in enumerate(sorted(longer, key=total, reverse=True)[: 2 * width]):
            update = replay(path)
            if not update.finish_reason and len(beams) < width:
                beams.append(path)
            elif update.finish_reason and rank < width:
                finished.append((total(path) / len(path), update))
    return [update for _, update in sorted(finished, key=lambda item: -item[0])[:width]]
