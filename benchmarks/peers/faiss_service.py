"""Baseline server: an async FastAPI handler that takes the vote of faiss's nearest neighbours."""

from collections import Counter

import faiss
import numpy as np
import pandas as pd
from fastapi import FastAPI
from pydantic import BaseModel

NEIGHBOR_COUNT = 10


class Sample(BaseModel):
    embedding: list[float]


def create_app(index_type: str) -> FastAPI:
    """Return an application that searches a faiss index, such as "Flat" or "HNSW32"."""
    vectors, labels = np.load("train.npy"), pd.read_csv("train.csv")["label"].to_numpy(object)
    index = faiss.index_factory(vectors.shape[1], index_type, faiss.METRIC_INNER_PRODUCT)
    index.add(vectors)
    app = FastAPI()

    @app.post("/predict")
    async def predict_sample(sample: Sample) -> dict[str, str]:
        _, indices = index.search(np.array([sample.embedding], np.float32), NEIGHBOR_COUNT)
        return {"prediction": Counter(labels[indices[0]]).most_common(1)[0][0]}

    return app


def create_exact_app() -> FastAPI:
    return create_app("Flat")


def create_approximate_app() -> FastAPI:
    return create_app("HNSW32")
