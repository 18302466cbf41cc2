// The order in which a task reads its weights, and what it asks for meanwhile.

// A part's outputs from the start of a panel on. Panels that hold only padding are never read.
typedef struct {
    int first, count;
} Columns;

// `together` of the panels take turns, a piece of their inputs at a time.
typedef struct {
    const char *data;
    size_t panel_size, piece_size;
    int panels, pieces, together;
    int lead;  // bytes by which prefetching leads a panel that is taken alone
    int panel, piece, first;  // where it is, and the first of the panels that are taking turns
} Walk;

static Walk walk_of(const Part *part, Columns columns, size_t panel_size, size_t piece_size, int lead) {
    int panels = CEIL_DIV(columns.count, COLUMNS);
    return (Walk){part->data + columns.first / COLUMNS * panel_size, panel_size, piece_size,
                  panels, CEIL_DIV(panel_size, piece_size), panels % STREAMS ? 1 : STREAMS, lead};
}

INLINE const char *piece_of(const Walk *w) { return w->data + w->panel * w->panel_size + w->piece * w->piece_size; }

// What to ask for during a piece: its share of the next pieces of a few neighbouring panels.
INLINE Streams following(const Walk *w) {
    if (w->together % STREAMS || w->together == 1) return streams_of(piece_of(w) + w->lead, w->piece_size);
    size_t turn = (unsigned)w->panel % STREAMS;
    size_t next = w->piece + 1 < w->pieces ? (w->piece + 1) * w->piece_size : w->together * w->panel_size;
    return after((Streams){w->data + (w->panel - turn) * w->panel_size + next, w->panel_size}, turn * w->piece_size);
}

// Whether there is another piece.
INLINE bool advance(Walk *w) {
    if (++w->panel < w->first + w->together) return true;
    if (++w->piece == w->pieces) w->piece = 0, w->first += w->together;
    return (w->panel = w->first) < w->panels;
}
