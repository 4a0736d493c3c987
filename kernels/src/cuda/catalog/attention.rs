//! The programs of attention by heads.

use super::{ALIGNMENT_SLACK, Blocked, PROMPT_ROWS, program};
use crate::cuda::compile::{Program, Source, source};
use crate::{AttentionShape, CacheFormat, Dtype, PAGE_TOKENS, Reach};

pub fn padded_head_size(shape: &AttentionShape) -> usize {
    shape.head_size.next_multiple_of(64)
}

/// The keys and values of one head in one page.
pub fn head_page_bytes(shape: &AttentionShape) -> usize {
    2 * PAGE_TOKENS * padded_head_size(shape) * if shape.cache == CacheFormat::Fp8 { 1 } else { 2 }
}

/// The blocks of decode attention that a multiprocessor should have.
pub fn decode_blocks(shape: &AttentionShape, hopper: bool) -> usize {
    if hopper && padded_head_size(shape) == 256 { 1 } else { 2 }
}

/// All that attention's kernels are compiled for.
#[derive(Clone, Copy)]
pub struct AttentionKind {
    pub dtype: Dtype,
    pub shape: AttentionShape,
    /// Its keys are the rows of a sheet.
    pub within_sheets: bool,
    pub hopper: bool,
}

impl AttentionKind {
    fn is_narrow(&self) -> bool {
        self.shape.cache == CacheFormat::Fp8
    }

    fn program(&self, source: &'static Source, more: &[(&'static str, usize)]) -> Program {
        let shape = &self.shape;
        let reach = match shape.reach {
            _ if self.within_sheets => 4,
            Reach::All | Reach::Window(_) => 0,
            Reach::Chunk(_) => 1,
            Reach::Blocks(_) => 2,
            Reach::Cross => 3,
        };
        let sizes = [
            ("HEAD_SIZE", shape.head_size),
            ("QUERY_HEADS", shape.query_heads),
            ("KV_HEADS", shape.kv_heads),
            ("REACH", reach),
            ("ROPE_SIZE", shape.rope_size),
            ("GATED", shape.gated.into()),
            ("FP8_CACHE", self.is_narrow().into()),
        ];
        program(source, self.dtype, &[&sizes, more].concat())
    }

    /// Outside Hopper's own paths a block stays under 99 KiB of shared memory, the least that any card offers.
    pub fn decode(&self, tokens: usize) -> Blocked {
        let (warps, stages) = match padded_head_size(&self.shape) {
            64 => (4, 3),
            128 => (4, if self.hopper { 3 } else { 2 }),
            _ => (4 / decode_blocks(&self.shape, self.hopper), 2),
        };
        let stages = if self.is_narrow() { 2 * stages } else { stages };
        let program =
            self.program(source!("decode_attention.cu"), &[("WARPS", warps), ("STAGES", stages), ("TOKENS", tokens)]);
        Blocked { program, threads: 32 * warps, shared_bytes: warps * stages * head_page_bytes(&self.shape) }
    }

    pub fn store(&self) -> Blocked {
        Blocked { program: self.program(source!("prompt_store.cu"), &[]), threads: 128, shared_bytes: 0 }
    }

    /// Whether prompts take Hopper's kernel, whose blocks stay resident.
    pub fn is_resident(&self) -> bool {
        self.hopper && padded_head_size(&self.shape).is_power_of_two()
    }

    pub fn prompt(&self) -> Blocked {
        let (padded, page_bytes) = (padded_head_size(&self.shape), head_page_bytes(&self.shape));
        let query_bytes = PROMPT_ROWS * padded * 2;
        if self.is_resident() {
            let (stages, pages, query_buffers) = match padded {
                64 => (3, 8, 2),
                128 => (2, 8, 2),
                _ => (2, 5, 1),
            };
            let widened_page_bytes = 2 * PAGE_TOKENS * padded * 2;
            let sizes = [("STAGES", stages), ("PAGES", pages), ("QUERY_BUFFERS", query_buffers)];
            let shared_bytes = query_buffers * query_bytes + stages * pages * widened_page_bytes + ALIGNMENT_SLACK;
            Blocked { program: self.program(source!("prompt_attention_hopper.cu"), &sizes), threads: 384, shared_bytes }
        } else {
            let stage_pages = if padded <= 128 { 4 } else { 1 };
            let program = self.program(source!("prompt_attention.cu"), &[("STAGE_PAGES", stage_pages)]);
            Blocked { program, threads: 256, shared_bytes: query_bytes + 2 * stage_pages * page_bytes }
        }
    }
}
