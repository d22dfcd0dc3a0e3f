"""Real torchmetrics classes, each with a way to draw a batch of a given size."""

from functools import partial

import torch
import torchmetrics as tm
from torchmetrics import classification, clustering, image, nominal, regression, retrieval, text, wrappers


def binary(size):
    return torch.rand(size), torch.arange(size) % 2


def classes(size):
    return torch.randn(size, 3).softmax(1), torch.arange(size) % 3


def labels(size):
    return torch.randint(3, (size,)), torch.arange(size) % 3


def reals(size):
    return torch.rand(size) + 0.1, torch.rand(size) + 0.1


def vectors(size):
    return torch.rand(size, 3) + 0.1, torch.rand(size, 3) + 0.1


def queries(size):
    return *binary(size), torch.randint(3, (size,))


def images(size):
    return torch.rand(size, 3, 16, 16), torch.rand(size, 3, 16, 16)


def sentences(size):
    return [[" ".join(map(str, row)) for row in torch.randint(4, (size, 6)).tolist()] for _ in range(2)]


def named(module, names, draw, *arguments, **options):
    return {name: (partial(getattr(module, name), *arguments, **options), draw) for name in names.split()}


def collection():
    scores = [
        classification.MulticlassPrecision(3),
        classification.MulticlassRecall(3),
        classification.MulticlassAUROC(3),
    ]
    return tm.MetricCollection(scores, prefix="val_")


METRICS = {
    **named(tm, "SumMetric MeanMetric MaxMetric MinMetric CatMetric", lambda size: [torch.randn(size)]),
    **named(
        classification,
        """BinaryAccuracy BinaryAUROC BinaryAveragePrecision BinaryCalibrationError BinaryCohenKappa BinaryF1Score
        BinaryHingeLoss BinaryJaccardIndex BinaryMatthewsCorrCoef BinaryPrecisionRecallCurve BinaryROC""",
        binary,
    ),
    **named(
        classification,
        "MulticlassAccuracy MulticlassAUROC MulticlassConfusionMatrix MulticlassSpecificity MulticlassStatScores",
        classes,
        3,
    ),
    **named(
        regression,
        """MeanSquaredError MeanAbsoluteError MeanAbsolutePercentageError MeanSquaredLogError R2Score ExplainedVariance
        PearsonCorrCoef SpearmanCorrCoef KendallRankCorrCoef ConcordanceCorrCoef LogCoshError TweedieDevianceScore
        RelativeSquaredError NormalizedRootMeanSquaredError""",
        reals,
    ),
    **named(regression, "CosineSimilarity KLDivergence", vectors),
    **named(retrieval, "RetrievalMAP RetrievalMRR RetrievalNormalizedDCG RetrievalPrecision RetrievalHitRate", queries),
    **named(clustering, "MutualInfoScore RandScore FowlkesMallowsIndex", labels),
    **named(nominal, "TheilsU", labels, 3),
    **named(image, "PeakSignalNoiseRatio StructuralSimilarityIndexMeasure", images, data_range=1.0),
    **named(image, "UniversalImageQualityIndex SpectralAngleMapper", images),
    **named(text, "WordErrorRate CharErrorRate MatchErrorRate EditDistance", sentences),
    "NRMSE by std": (lambda: regression.NormalizedRootMeanSquaredError("std", 3), vectors),
    "MetricCollection": (collection, classes),
    "CompositionalMetric": (lambda: regression.MeanSquaredError() + regression.MeanAbsoluteError(), reals),
    "ClasswiseWrapper": (lambda: wrappers.ClasswiseWrapper(classification.MulticlassRecall(3, average=None)), classes),
    "MultioutputWrapper": (lambda: wrappers.MultioutputWrapper(regression.MeanSquaredError(), 3), vectors),
}
