"""Nearest-neighbor search with Faiss, and grouping rows by their matches."""

import math

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

MAX_EXACT_SEARCH_SIZE = 10_000
PROBED_LIST_COUNT = 48
RERANK_FACTOR = 2
QUERIES_PER_BATCH = 4096  # Faiss allocates lookup tables for all queries of a call.


def find_nearest_neighbors(
    vectors: np.ndarray, queries: np.ndarray, neighbor_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the squared distances and indices of the `neighbor_count` `vectors` nearest to `queries`.

    Above `MAX_EXACT_SEARCH_SIZE` vectors, an inverted file of product-quantized codes selects candidates,
    whose distances are then exact. A missing neighbor has the index -1 and a very large distance.
    """
    import faiss

    count, dimension = vectors.shape
    if count <= MAX_EXACT_SEARCH_SIZE:
        return faiss.knn(queries, vectors, neighbor_count)
    list_count = 2 * math.isqrt(count)
    index = faiss.index_factory(dimension, f"IVF{list_count},PQ{dimension // 4}x4fs,RFlat")
    parameters = f"nprobe={PROBED_LIST_COUNT},k_factor_rf={RERANK_FACTOR}"
    faiss.ParameterSpace().set_index_parameters(index, parameters)  # type: ignore[arg-type]
    index.train(vectors[:: max(1, count // (40 * list_count))])
    index.add(vectors)
    batches = np.array_split(queries, math.ceil(len(queries) / QUERIES_PER_BATCH))
    distances, indices = zip(*(index.search(batch, neighbor_count) for batch in batches), strict=True)
    return np.concatenate(distances), np.concatenate(indices)


def label_components(node_count: int, first_nodes: np.ndarray, second_nodes: np.ndarray) -> np.ndarray:
    """Return each node's connected component, given the edges from `first_nodes` to `second_nodes`."""
    edges = np.ones(len(first_nodes), bool), (first_nodes, second_nodes)
    return connected_components(coo_array(edges, (node_count, node_count)), directed=False)[1]
