// The one loop of attention: a few queries' factors times a matrix of float16, for scores and results alike.
//
// A sum runs down a column, and never across a vector's lanes. So every variant has the same bits.
#pragma once

#include "simd.h"

// sums[query][column] = factors[query][:] @ halves[:][column]
typedef struct {
    const float *factors;
    size_t factor_stride;
    const Half *halves;
    size_t count, columns, stride;
    float *sums[QUERIES];
    size_t ahead;  // bytes from what is read to what is prefetched
} Contraction;

// What becomes of a sum: it replaces the one that was there, goes on from that, or is divided by its factors' sum.
typedef enum { REPLACE, CONTINUE, AVERAGE } Ending;

INLINE void contract_part(const Contraction *c, size_t column, int queries, int vectors, Ending ending) {
    Floats sums[QUERIES][SUMS], totals[QUERIES];
    UNROLL for (int q = 0; q < queries; q++) {
        totals[q] = splat(0);
        UNROLL for (int v = 0; v < vectors; v++)
            sums[q][v] = ending == CONTINUE ? load(c->sums[q] + column + v * LANES) : splat(0);
    }
    for (size_t i = 0; i < c->count; i++) {
        const Half *halves = c->halves + i * c->stride + column;
        prefetch((uintptr_t)halves + c->ahead, vectors * LANES * sizeof(Half));
        Floats row[SUMS];
        UNROLL for (int v = 0; v < vectors; v++)
            row[v] = load_halves(halves + v * LANES);
        UNROLL for (int q = 0; q < queries; q++) {
            Floats factor = splat(c->factors[q * c->factor_stride + i]);
            if (ending == AVERAGE) totals[q] += factor;
            UNROLL for (int v = 0; v < vectors; v++)
                sums[q][v] = fused(factor, row[v], sums[q][v]);
        }
    }
    UNROLL for (int q = 0; q < queries; q++) {
        UNROLL for (int v = 0; v < vectors; v++) {
            store(c->sums[q] + column + v * LANES, ending == AVERAGE ? sums[q][v] / totals[q] : sums[q][v]);
        }
    }
}

INLINE void contract_with(const Contraction *c, int queries, Ending ending) {
    int vectors = least(SUMS / (queries == 3 ? 4 : queries), PAGE / LANES);
    size_t column = 0;
    for (; column + vectors * LANES <= c->columns; column += vectors * LANES) {
        contract_part(c, column, queries, vectors, ending);
    }
    for (; column < c->columns; column += LANES) contract_part(c, column, queries, 1, ending);
}

INLINE void contract(const Contraction *c, size_t queries, Ending ending) {
    if (queries == 1) contract_with(c, 1, ending);
    if (queries == 2) contract_with(c, 2, ending);
    if (queries == 3) contract_with(c, 3, ending);
    if (queries == 4) contract_with(c, 4, ending);
}
