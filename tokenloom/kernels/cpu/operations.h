// The operations, written once for every instruction set.
//
// The rule that they all keep: an output element is summed in one order, whatever the number of rows, the chunking or
// the threads. So threads split outputs and never a sum, and the build forbids the compiler to fuse or reorder them.
#include "numerics.h"
#include "prefetch.h"
#include "tile.h"

#include "superblock.h"
#include "quantized_rows.h"
#include "code_tile.h"
#include "walk.h"
#include "panel.h"
#include "adapter.h"

#include "cache_codes.h"
#include "attention.h"
#include "cache_write.h"
#include "attend.h"
#include "attention_plan.h"
#include "embed.h"
#include "staging.h"
#include "project.h"
#include "experts.h"
#include "latent.h"
#include "recurrent.h"
#include "delta.h"
#include "scan.h"
#include "rows.h"
#include "sample.h"

const Isa ISA = {ISA_NAME, BUILD_NAME, COLUMNS, BF16_DEPTH, INT8_OFFSET, INT16_DOT,
                 embed, project, experts, attend, attend_latent, convolve, delta_rule, scan, row_operation, sample};

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
