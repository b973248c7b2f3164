"""A planner made from the data alone: equal clusters of the text, and each token's vote for the cluster that follows.

It reads a sample of the training tokens and no model, so it costs about a second whatever the size of the run.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SPAN_TOKENS = 128  # of each sampled span, after the tokens that a plan reads
SPANS_PER_CLUSTER, MOST_SPANS = 1024, 2**16
ROUNDS = 20
SHARPNESS = 100  # turns cosines into logits; lower values keep the clusters more equal and less pure
FIT_STEPS, FIT_ROWS, FIT_RATE = 150, 512, 0.01
BAYES_SHRINK = 0.15  # naive Bayes takes the tokens for independent, and so is far too sure


class Clusters(NamedTuple):
    votes: Tensor  # [vocab, clusters], whose mean over a prefix gives the logits of its text's cluster
    information: float  # the nats that a text's cluster tells about one of its tokens


def find_clusters(tokens: np.ndarray, vocab: int, clusters: int, prefix: int, seed: int) -> Clusters:
    generator = torch.Generator().manual_seed(seed)
    length = min(prefix + SPAN_TOKENS, len(tokens))
    count = max(clusters, min(SPANS_PER_CLUSTER * clusters, MOST_SPANS, 4 * len(tokens) // length))
    starts = torch.randint(len(tokens) - length + 1, (count, 1), generator=generator).numpy()
    spans = torch.from_numpy(tokens[starts + np.arange(length)].astype(np.int64))
    labels = balanced_clusters(spans, vocab, clusters)
    counts = _sums(spans, torch.ones(spans.shape), labels, vocab, clusters)
    joint = counts / counts.sum()
    information = torch.xlogy(joint, joint / (joint.sum(0) * joint.sum(1, keepdim=True)).clamp(min=1e-30)).sum()
    return Clusters(prefix * _fit_votes(spans, labels, counts, min(prefix, length), generator), information.item())


def balanced_clusters(spans: Tensor, vocab: int, clusters: int) -> Tensor:
    """[spans] labels from k-means on tf-idf vectors, with the assignment pushed towards equal sizes."""
    ids = spans.sort().values
    is_first = F.pad(ids.diff() > 0, (1, 0), value=True)  # a token counts once in a span
    rarity = -(ids[is_first].bincount(minlength=vocab) / len(ids) + 1e-3).log()
    values = F.normalize(rarity[ids] * is_first)  # each span's vector, as `values` at `ids`
    centres = _sums(ids[:clusters], values[:clusters], torch.arange(clusters), vocab, clusters)
    for _ in range(ROUNDS):
        cosines = F.embedding_bag(ids, F.normalize(centres, dim=0), per_sample_weights=values, mode="sum")
        labels = _balanced(cosines * SHARPNESS).argmax(1)
        centres = _sums(ids, values, labels, vocab, clusters)
    return labels


def _balanced(logits: Tensor) -> Tensor:
    """Sinkhorn's iteration: each span's shares sum to one, and every cluster gets the same total."""
    logits = logits.T.contiguous().log_softmax(0)
    for _ in range(30):
        logits = logits.log_softmax(1).log_softmax(0)
    return logits.T


def _sums(ids: Tensor, values: Tensor, labels: Tensor, vocab: int, clusters: int) -> Tensor:
    """[vocab, clusters] the total of each token's values in each cluster."""
    places = ids * clusters + labels[:, None]
    return places.flatten().bincount(values.flatten(), vocab * clusters).view(vocab, clusters)


@torch.enable_grad()
def _fit_votes(spans: Tensor, labels: Tensor, counts: Tensor, prefix: int, generator: torch.Generator) -> Tensor:
    """Logistic regression from a few tokens to the cluster of their whole span. Naive Bayes is where it starts."""
    bayes = ((counts + 1) / (counts + 1).sum(0)).log()
    votes = (BAYES_SHRINK * (bayes - bayes.mean(1, keepdim=True))).requires_grad_()
    optimizer = torch.optim.Adam([votes], FIT_RATE)
    for _ in range(FIT_STEPS):
        rows = torch.randint(len(spans), (FIT_ROWS,), generator=generator)
        starts = torch.randint(spans.shape[1] - prefix + 1, (FIT_ROWS, 1), generator=generator)
        read = spans[rows[:, None], starts + torch.arange(prefix)]
        F.cross_entropy(F.embedding(read, votes).sum(1), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return votes.detach()
