// The first pass of attention: norms and rotation, staging the queries, and writing keys and values to the cache.

INLINE void rotate(float *head, int half, const float *angles) {
    for (int i = 0; i < half; i++) {
        float x = head[i], y = head[half + i], cos = angles[i], sin = angles[half + i];
        head[i] = x * cos - y * sin;
        head[half + i] = y * cos + x * sin;
    }
}

// Normalize and rotate one of a row's query, key or value heads. `wide` has the moments of a norm over all of them.
INLINE void read_head(const Attending *j, const float *heads, int head, Norm norm, const Moments *wide,
                      const float *angles, float *to) {
    int head_size = j->a->head_size, half = angles ? j->a->rotated / 2 : 0;
    const float *from = heads + head * head_size;
    if (wide) norm.weight += head * head_size;
    Moments m = wide ? *wide : moments(from, head_size, &norm);
    for (int i = 0; i < j->size; i += LANES) WRITE(to + i, normalized(from, i, head_size, &norm, m));
    rotate(to, half, angles);
}

INLINE void narrow(const float *from, int size, int format, char *to) {
    for (int i = 0; i < size; i += LANES) {
        if (format == F32) WRITE(to + 4 * i, load(from + i));
        else WRITE(to + 2 * i, format == F16 ? to_f16(load(from + i)) : to_bf16(load(from + i)));
    }
}

// Put one position's key and value, which are in the cache's format, in their places in two blocks.
INLINE void scatter(const char *key, const char *value, char *keys, char *values, size_t slot, int size, const int format) {
    const int depth = depth_of(format), bytes = b_size(format);
    for (int i = 0; i < size; i += depth)
        memcpy(keys + (i * BLOCK + slot * depth) * bytes, key + i * bytes, depth * bytes);
    for (int strip = 0; value && strip < size; strip += STRIP) {
        char *to = values + (strip * BLOCK + slot / depth * STRIP * depth + slot % depth) * bytes;
        for (int i = 0; i < STRIP; i++) memcpy(to + i * depth * bytes, value + (strip + i) * bytes, bytes);
    }
}

// Write one position of the blocks at `at`. Latent attention has no value.
INLINE void write_as(const Attention *a, size_t at, size_t slot, const float *key, const float *value, int size,
                     const int format) {
    char stored[2][size * b_size(format)], *keys = a->keys + at, *values = value ? a->values + at : NULL;
    if (has_scales(format)) {
        float *key_scales = block_scales(keys, size, 0, format), *value_scales = block_scales(values, size, 0, format);
        key_scales[slot] = format == CODES8 ? encode(key, size, stored[0], 1) : encode_key(key, size, stored[0]);
        value_scales[slot] = format == CODES8 ? encode(value, size, stored[1], 1) : encode_value(value, size, stored[1]);
    } else {
        narrow(key, size, format, stored[0]);
        if (value) narrow(value, size, format, stored[1]);
    }
    scatter(stored[0], value ? stored[1] : NULL, keys, values, slot, size, format);
}

// The offset of the block that a row writes to.
INLINE size_t written_block(const Attending *j, int row, int kv_head) {
    int block = block_table(j, j->context->row_chunks[row])[row_position(j->context, row) / BLOCK];
    return place(j->a, kv_head, block) * j->block_bytes;
}

static void write_head(const Attending *j, int row, int kv_head, const float *key, const float *value, int size) {
    const Attention *a = j->a;
    size_t at = written_block(j, row, kv_head), slot = row_position(j->context, row) % BLOCK;
    if (a->format == CODES8) write_as(a, at, slot, key, value, size, CODES8);
    else if (a->format == CODES16) write_as(a, at, slot, key, value, size, CODES16);
    else if (a->format == F32) write_as(a, at, slot, key, value, size, F32);
    else if (a->format == F16) write_as(a, at, slot, key, value, size, F16);
    else write_as(a, at, slot, key, value, size, BF16);
}

// Unseen values are multiplied by zero, so the cache must never hold one that is not finite.
// The key carries such a fault instead, to the queries that do see it.
INLINE bool is_faulty(const float *value, int size, int format) {
    vf faults = {0}, limit = splat(format == F16 ? 65520 : 3.39e38f);
    for (int i = 0; i < size; i += LANES) faults += choose(magnitude(load(value + i)) < limit, splat(0), splat(1));
    return lane_sum(faults);
}

INLINE const float *rotary_row(const Attention *a, int index) {
    return a->rotary + (size_t)(a->chunked ? index % a->window : index) * a->rotated;
}

// A row's cosines and then its sines. They are gathered into `room` if its position has several axes.
INLINE const float *angles_of(const Attention *a, const Step *step, int row, float *room) {
    if (!a->rotary_axes) return rotary_row(a, step->rotary_rows[row]);
    for (int i = 0, half = a->rotated / 2; i < half; i++) {
        const float *from = rotary_row(a, step->rotary_rows[a->rotary_axes[i] * step->rows + row]);
        room[i] = from[i], room[half + i] = from[half + i];
    }
    return room;
}

static void write_rows(void *job, int index, int thread) {
    const Attending *j = job;
    const Attention *a = j->a;
    const Step *step = j->context->step;
    float query[j->size], key[j->size], value[j->size], gathered[j->size];
    int first = index / j->write_parts * WRITE_ROWS, part = index % j->write_parts, heads = a->heads + a->kv_heads;
    for (int row = first; row < MIN(step->rows, first + WRITE_ROWS); row++) {
        const float *angles = a->rotary ? angles_of(a, step, row, gathered) : NULL;
        const float *queries = j->qkv + row * j->qkv_stride, *keys = queries + a->heads * a->head_size;
        float scale = a->scale * LOG2_E * (a->query_scales ? a->query_scales[row_position(j->context, row)] : 1);
        Moments of_queries = {0}, of_keys = {0};
        if (a->wide_norms) of_queries = moments(queries, a->heads * a->head_size, &a->query_norm);
        if (a->wide_norms && !a->shares_cache) of_keys = moments(keys, a->kv_heads * a->head_size, &a->key_norm);
        for (int head = part * heads / j->write_parts; head < (part + 1) * heads / j->write_parts; head++) {
            int h = head / (j->group + 1), g = head % (j->group + 1);  // a key head follows its group of queries
            if (g < j->group) {
                read_head(j, queries, h * j->group + g, a->query_norm, a->wide_norms ? &of_queries : NULL, angles, query);
                if (a->format == CODES8) spread(query, a->head_size);
                char *to = j->queries + (((size_t)h * step->rows + row) * j->group + g) * j->query_bytes;
                if (a->format == CODES16) *query_scale(j, to) = encode_key(query, j->size, to) * scale;
                else for (int i = 0; i < j->size; i += LANES) write_a(to, i, load(query + i) * scale, a->format);
            }
            if (g < j->group || a->shares_cache) continue;
            read_head(j, keys, h, a->key_norm, a->wide_norms ? &of_keys : NULL, angles, key);
            read_head(j, keys + a->kv_heads * a->head_size, h, a->value_norm, NULL, NULL, value);
            if (a->format == CODES8) spread(key, a->head_size);
            if (is_faulty(value, j->size, a->format)) key[0] = NAN, memset(value, 0, sizeof value);
            write_head(j, row, h, key, value, j->size);
        }
    }
}
