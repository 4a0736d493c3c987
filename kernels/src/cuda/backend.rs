//! `Backend` for one CUDA device.

use std::ops::Range;
use std::rc::Rc;

use super::adapters::{AdapterKernels, Adapters, start_updates};
use super::attention::{self, HeadAttention, KvPool, Operands};
use super::delta::{Delta, StatePool};
use super::device::{Device, Event, Graph};
use super::expert_routing::{OwnRows, Router};
use super::experts::Experts;
use super::latent::{self, LatentAttention};
use super::matrix::{Matrix, Storage};
use super::memory::DeviceBuffer;
use super::nccl::{self, Group, Groups};
use super::packed::PackedPlan;
use super::product::{Product, Products};
use super::rearrange::Rearranger;
use super::rope::Rope;
use super::sampler::Sampler;
use super::staging::Staging;
use super::step::{Staged, StepPlanner};
use super::tensors::{Normed, Tensor};
use super::tuning::Tuning;
use super::upload::Uploader;
use super::{catalog, libraries, residual, streamed};
use crate::cpu::Interrupt;
use crate::{
    AdapterShape, AdapterSlot, AttentionShape, Backend, Batch, CacheScales, Capacity, DeltaShape, DeltaWeights, Dtype,
    Exchange, ExchangeTime, Expansion, ExpertCounts, ExpertShape, ExpertWeights, Gate, HeldExpert, Inspect,
    LatentInputs, LatentShape, Linear, LowRank, MAX_DRAFTS, Memory, Norm, Overlay, Reach, Residual, Result, RopeShape,
    RowOrder, Sampled, Slot, StateId, StepTicket, Update, WeightBlock, WideNorm,
};

const LARGEST_GRAPH: usize = 512;

/// Runs in bfloat16 or float16 on one card of the Ampere generation or later.
pub struct CudaBackend {
    pub(super) device: Rc<Device>,
    capacity: Capacity,
    pub(super) hopper: bool,
    pub(super) products: Products,
    pub(super) rearranger: Rearranger,
    /// Made with the first room for adapters.
    adapter_kernels: Option<AdapterKernels>,
    sampler: Sampler,
    staging: Staging,
    pub(super) uploader: Uploader,
    last_chosen: DeviceBuffer,
    /// 0, 1, 2 and so on.
    row_numbers: DeviceBuffer,
    planner: StepPlanner,
    staged: Staged,
    groups: Groups,
}

pub enum Attention {
    Heads(Box<HeadAttention>),
    Latent(Box<LatentAttention>),
}

impl Attention {
    pub(super) fn heads(&self) -> &HeadAttention {
        let Self::Heads(heads) = self else { panic!("latent attention goes to `attend_latent`") };
        heads
    }
}

impl CudaBackend {
    pub fn new(ordinal: usize, dtype: Dtype, capacity: Capacity) -> Result<Self> {
        Self::with_tuning(ordinal, dtype, capacity, Tuning::default())
    }

    #[doc(hidden)]
    pub fn with_tuning(ordinal: usize, dtype: Dtype, capacity: Capacity, tuning: Tuning) -> Result<Self> {
        let device = Device::open(ordinal, dtype)?;
        libraries::NVRTC.load()?;
        let hopper = device.capability == 90 && tuning.hopper_paths;
        let (planner, lanes) = (StepPlanner::default(), Self::STEPS_IN_FLIGHT + 1);
        let metadata_bytes = planner.bytes(&capacity) + Sampler::metadata_bytes(&capacity);
        let row_numbers = DeviceBuffer::zeroed(&device, capacity.tokens * size_of::<u32>())?;
        row_numbers.write(0, &(0..capacity.tokens as u32).collect::<Vec<_>>())?;
        Ok(Self {
            row_numbers,
            sampler: Sampler::new(&device, &capacity, lanes)?,
            rearranger: Rearranger::new(&device)?,
            products: Products::new(&device, tuning, hopper, capacity.tokens)?,
            staging: Staging::new(&device, lanes, metadata_bytes, Sampler::result_bytes(&capacity))?,
            uploader: Uploader::new(&device),
            last_chosen: DeviceBuffer::zeroed(&device, capacity.sequences * size_of::<u32>())?,
            planner,
            adapter_kernels: None,
            staged: Staged::default(),
            groups: Groups::new(&device),
            device,
            capacity,
            hopper,
        })
    }

    /// Lets another thread abort the groups that it joins from now on.
    pub fn interrupted_by(mut self, interrupt: Interrupt) -> Self {
        self.groups.interrupt = interrupt;
        self
    }

    #[doc(hidden)]
    pub fn tuning(&mut self) -> &mut Tuning {
        &mut self.products.tuning
    }

    #[doc(hidden)]
    pub fn packed_plan(&self, matrix: &Matrix, tokens: usize) -> Option<PackedPlan> {
        self.products.packed.plan(&self.products.tuning.packed, matrix.parts()?, tokens, matrix.width)
    }

    fn grow_staging(&mut self) -> Result<()> {
        self.staging.reserve(&self.device, self.planner.bytes(&self.capacity) + Sampler::metadata_bytes(&self.capacity))
    }

    fn busy_items(&mut self, blocks_an_item: usize, blocks_a_multiprocessor: usize) -> usize {
        *self.planner.busy_items.get_or_insert(attention::busy_items(
            &self.device,
            blocks_an_item,
            blocks_a_multiprocessor,
        ))
    }

    /// Unlike a plain wait, it ends when a group loses a peer.
    pub(super) fn await_device(&self) -> Result<()> {
        let queued = Event::new(&self.device)?;
        queued.record()?;
        while !queued.has_passed()? {
            self.groups.check()?;
            std::thread::yield_now();
        }
        self.groups.check()
    }

    pub(super) fn tensor(&self, rows: usize, width: usize) -> Result<Tensor> {
        Tensor::zeroed(&self.device, self.device.dtype, rows, width)
    }
}

impl Backend for CudaBackend {
    type Matrix = Matrix;
    type Vector = Tensor;
    type Adapters = Adapters;
    type Activations = Tensor;
    type Normed = Normed;
    type Logits = Tensor;
    type Rope = Rope;
    type Attention = Attention;
    type KvPool = KvPool;
    type Delta = Delta;
    type StatePool = StatePool;
    type Experts = Experts;
    type Router = Router;
    type Invitation = Vec<u8>;
    type Group = Group;
    type Graph = Graph;

    const STEPS_IN_FLIGHT: usize = 3;

    fn memory(&self) -> Result<Option<Memory>> {
        self.device.memory().map(Some)
    }

    fn expect_drafts(&mut self, drafts: usize) {
        assert!(drafts <= MAX_DRAFTS && self.planner.busy_items.is_none());
        self.planner.drafts = drafts;
    }

    fn matrix(&mut self, columns: usize, blocks: &[WeightBlock<'_>]) -> Result<Matrix> {
        let rows = blocks.iter().map(WeightBlock::rows).sum();
        if blocks.iter().any(WeightBlock::is_packed) {
            let parts = self.products.packed.load((&mut self.uploader, &self.products.rowwise), columns, blocks)?;
            return Ok(Matrix { rows, width: columns, storage: Storage::Packed(parts) });
        }
        let matrix = self.tensor(rows, columns)?;
        let mut first_row = 0;
        for block in blocks {
            self.uploader.fill(&self.products.rowwise, block, &matrix, first_row)?;
            first_row += block.rows();
        }
        Ok(matrix.into())
    }

    fn vector(&mut self, values: &[f32]) -> Result<Tensor> {
        let vector = self.tensor(1, values.len())?;
        vector.write(values)?;
        Ok(vector)
    }

    fn exact_vector(&mut self, values: &[f32]) -> Result<Tensor> {
        let vector = Tensor::zeroed(&self.device, Dtype::F32, 1, values.len())?;
        vector.write(values).map(|()| vector)
    }

    fn adapters(&mut self, shape: AdapterShape) -> Result<Adapters> {
        self.planner.adapter_slots = self.planner.adapter_slots.max(shape.slots);
        self.grow_staging()?;
        let kernels = self.adapter_kernels.take().map_or_else(|| AdapterKernels::new(&self.device), Ok)?;
        self.adapter_kernels.insert(kernels).make_room(&self.device, shape, self.capacity.tokens)
    }

    fn load_adapter(
        &mut self,
        adapters: &mut Adapters,
        slot: AdapterSlot,
        updates: &[Option<LowRank<'_>>],
    ) -> Result<()> {
        adapters.load(slot, updates)
    }

    fn activations(&mut self, width: usize) -> Result<Tensor> {
        self.tensor(self.capacity.tokens, width)
    }

    fn normed(&mut self, width: usize) -> Result<Normed> {
        let values = self.tensor(self.capacity.tokens.max(self.capacity.sequences), width)?;
        Ok(Normed { values, squares: streamed::squares_buffer(&self.device, width)?, pending: None })
    }

    fn logits(&mut self, width: usize) -> Result<Tensor> {
        Tensor::zeroed(&self.device, Dtype::F32, self.capacity.sequences, width)
    }

    fn rope(&mut self, shape: RopeShape<'_>, table: &[f32]) -> Result<Rope> {
        Rope::new(&self.device, shape, table)
    }

    fn attention(&mut self, shape: AttentionShape) -> Result<Attention> {
        if shape.reach == Reach::Cross {
            self.planner.expect_cross_attention();
            self.grow_staging()?;
        }
        let busy_items =
            self.busy_items(attention::blocks_an_item(&shape, 1), catalog::decode_blocks(&shape, self.hopper));
        HeadAttention::new(&self.device, shape, self.hopper, self.planner.drafts, busy_items)
            .map(Box::new)
            .map(Attention::Heads)
    }

    fn latent_attention(&mut self, shape: LatentShape) -> Result<Attention> {
        self.planner.expect_latent_attention();
        let busy_items = self.busy_items(latent::blocks_an_item(&shape), 2);
        LatentAttention::new(&self.device, shape, self.capacity.tokens, busy_items, self.hopper)
            .map(Box::new)
            .map(Attention::Latent)
    }

    fn page_bytes(&self, attention: &Attention) -> usize {
        match attention {
            Attention::Heads(heads) => heads.page_bytes(),
            Attention::Latent(latent) => latent.page_bytes(),
        }
    }

    fn kv_pool(&mut self, attention: &Attention, pages: usize) -> Result<KvPool> {
        // Pools come last: the weights are in, and steps are about to start.
        self.products.load_kernels()?;
        KvPool::new(&self.device, pages * self.page_bytes(attention))
    }

    fn scale_cache(&mut self, pool: &mut KvPool, scales: CacheScales) {
        pool.scales = scales;
    }

    fn delta(&mut self, shape: DeltaShape) -> Result<Delta> {
        self.planner.expect_recurrence();
        Delta::new(&self.device, shape, self.capacity.tokens, self.planner.drafts, self.hopper)
    }

    fn state_bytes(&self, delta: &Delta) -> usize {
        delta.state_bytes()
    }

    fn state_pool(&mut self, delta: &Delta, states: usize) -> Result<StatePool> {
        self.products.load_kernels()?;
        delta.pool(&self.device, states)
    }

    fn copy_state(&mut self, pool: &mut StatePool, from: StateId, to: StateId) -> Result<()> {
        pool.copy(from, to)
    }

    fn experts(&mut self, shape: ExpertShape) -> Result<Experts> {
        Experts::new(&self.device, shape, self.capacity.tokens, self.hopper)
    }

    fn load_expert(&mut self, experts: &mut Experts, slot: usize, weights: ExpertWeights<'_>) -> Result<()> {
        experts.load(&mut self.products, &mut self.uploader, slot, weights)
    }

    fn router(&mut self, experts: &Experts, weight: Matrix, bias: Option<&[f32]>) -> Result<Router> {
        Router::new(&self.device, &experts.shape.routing, weight, bias)
    }

    fn place_experts(&mut self, router: &mut Router, held: &[Option<HeldExpert>]) -> Result<()> {
        router.place(held)
    }

    fn expert_counts(&mut self, router: &Router) -> Result<ExpertCounts> {
        router.counts()
    }

    fn invite(&mut self) -> Result<(Vec<u8>, Vec<u8>)> {
        nccl::new_ticket().map(|ticket| (ticket.clone(), ticket))
    }

    fn host(&mut self, invitation: Vec<u8>, ranks: usize) -> Result<Group> {
        self.join(&invitation, 0, ranks)
    }

    fn join(&mut self, ticket: &[u8], rank: usize, ranks: usize) -> Result<Group> {
        self.groups.join(ticket, rank, ranks)
    }

    fn reset_counts(&mut self, slot: Slot, prompt: &[u32], generated: &[u32]) -> Result<()> {
        self.sampler.reset_counts(slot, prompt, generated)
    }

    fn add_counts(&mut self, slot: Slot, generated: &[u32]) -> Result<()> {
        self.sampler.add_counts(slot, &[], generated)
    }

    fn begin(&mut self, batch: &Batch<'_>) -> Result<()> {
        self.products.shapes_recur = batch.graph_size.is_some_and(|size| self.graph_sizes().contains(&size));
        self.staged = self.staging.begin(|writer, places| {
            let staged = self.planner.stage(batch, writer)?;
            self.sampler.stage(&batch.outputs, writer, places).map(|()| staged)
        })?;
        Ok(())
    }

    fn embed(&mut self, table: &Matrix, first_token: usize, scale: f32, hidden: &mut Tensor) -> Result<()> {
        let inputs = [self.staged.tokens, self.last_chosen.address];
        self.products.embed(table, (first_token, scale), inputs, self.staged.rows, hidden)
    }

    fn overlay(&mut self, overlays: &[Overlay<'_>], update: Update, hidden: &mut Tensor) -> Result<()> {
        overlays.iter().try_for_each(|&overlay| self.rearranger.overlay(&mut self.uploader, overlay, update, hidden))
    }

    fn normalise(&mut self, hidden: &Tensor, norm: &Norm<Self>, out: &mut Normed) -> Result<()> {
        self.products.normalise(hidden, self.staged.rows, Some((norm, out)))
    }

    fn copy_rows(
        &mut self,
        from: &Tensor,
        order: RowOrder,
        norm: Option<&Norm<Self>>,
        out: &mut Tensor,
        first_column: usize,
    ) -> Result<()> {
        let picked = if order == RowOrder::Sources { self.staged.sources } else { 0 };
        self.products.norms.copy_rows(from, picked, self.staged.rows, norm, out, first_column)
    }

    fn project(&mut self, input: &Normed, linear: &Linear<Self>, out: &mut Tensor) -> Result<()> {
        let product = Product::of_normed(self.staged.rows, input, linear);
        let updates = start_updates(&self.adapter_kernels, &self.staged, linear, product)?;
        self.products.plain(product, out)?;
        updates.map_or(Ok(()), |updates| updates.add_to(out))
    }

    fn project_gated(
        &mut self,
        input: &Normed,
        linear: &Linear<Self>,
        gate: Gate,
        scratch: &mut Tensor,
        out: &mut Tensor,
    ) -> Result<()> {
        let product = Product::of_normed(self.staged.rows, input, linear);
        match start_updates(&self.adapter_kernels, &self.staged, linear, product)? {
            Some(updates) => self.products.plain(product, scratch).and_then(|()| updates.gate(gate, scratch, out)),
            None => self.products.gated(product, gate, scratch, out),
        }
    }

    fn project_residual(&mut self, input: &Tensor, linear: &Linear<Self>, residual: Residual<'_, Self>) -> Result<()> {
        let product = Product::new(self.staged.rows, input, linear);
        let updates = start_updates(&self.adapter_kernels, &self.staged, linear, product)?;
        let add_updates = |out: &Tensor| updates.map_or(Ok(()), |updates| updates.add_to(out));
        residual::add(&mut self.products, product.tokens, residual, |products, target| match target.update {
            // The updates go first, so that the product can still do the next norm.
            Update::Add => add_updates(target.out).and_then(|()| products.residual(product, target.out, target.next)),
            Update::Replace => products.plain(product, target.out).and_then(|()| add_updates(target.out)),
        })
    }

    fn normalise_wide(
        &mut self,
        qkv: &mut Tensor,
        norms: &[WideNorm<Self>; 2],
        group: Option<&mut Group>,
    ) -> Result<()> {
        self.products.norms.normalise_wide(qkv, self.staged.rows, norms, group.as_deref())
    }

    fn clamp(&mut self, values: &mut Tensor, limit: f32) -> Result<()> {
        self.products.rowwise.clamp(values, self.staged.rows, limit)
    }

    fn attend(
        &mut self,
        attention: &Attention,
        rope: Option<&Rope>,
        head_norms: Option<(&Norm<Self>, &Norm<Self>)>,
        qkv: &mut Tensor,
        pool: &mut KvPool,
        out: &mut Tensor,
    ) -> Result<()> {
        let head_norms = head_norms.unzip().into();
        attention.heads().attend(&self.staged.attention, Operands { rope, head_norms, qkv, pool, out })
    }

    fn attend_cross(
        &mut self,
        attention: &Attention,
        query_norm: Option<&Norm<Self>>,
        queries: &mut Tensor,
        pool: &KvPool,
        out: &mut Tensor,
    ) -> Result<()> {
        // No block writes the rows that see nothing.
        out.clear(self.staged.rows)?;
        let operands = Operands { rope: None, head_norms: [query_norm, None], qkv: queries, pool, out };
        attention.heads().attend(&self.staged.cross, operands)
    }

    fn mask_unfed(&mut self, values: &mut Tensor) -> Result<()> {
        self.rearranger.mask_rows(values, self.staged.rows, self.staged.fed)
    }

    fn recur(
        &mut self,
        delta: &Delta,
        weights: &DeltaWeights<Self>,
        projected: &mut Tensor,
        pool: &mut StatePool,
        out: &mut Tensor,
    ) -> Result<()> {
        delta.recur(&self.staged.delta, weights, projected, pool, out)
    }

    fn attend_latent(
        &mut self,
        attention: &Attention,
        rope: &Rope,
        expansion: &Expansion<Self>,
        LatentInputs { queries, compressed }: LatentInputs<'_, Self>,
        pool: &mut KvPool,
        out: &mut Tensor,
    ) -> Result<()> {
        let Attention::Latent(attention) = attention else { panic!("attention by heads goes to `attend`") };
        let operands = latent::Operands { rows: self.staged.rows, rope, expansion, queries, compressed, pool, out };
        attention.attend(&mut self.products, &self.staged.latent, operands)
    }

    fn run_experts(
        &mut self,
        experts: &mut Experts,
        router: &mut Router,
        input: &Normed,
        exchange: Option<Exchange<'_, Self>>,
    ) -> Result<()> {
        let own = OwnRows { first: 0, rows: self.staged.rows, live: self.staged.live_rows };
        match exchange {
            Some(exchange) => experts.run_exchanged(&mut self.products, router, input, own, exchange),
            None => experts.run(&mut self.products, router, input, own),
        }
    }

    fn add_experts(
        &mut self,
        experts: &mut Experts,
        shared: Option<(&Tensor, &Linear<Self>)>,
        residual: Residual<'_, Self>,
    ) -> Result<()> {
        let rows = self.staged.rows;
        let shared = shared.map(|(input, linear)| Product::new(rows, input, linear));
        residual::add(&mut self.products, rows, residual, |products, target| experts.sum(products, shared, target))
    }

    fn keep_output_rows(&mut self, hidden: &mut Tensor, scratch: &mut Normed) -> Result<()> {
        let Staged { rows, outputs, output_rows, .. } = &mut self.staged;
        self.products.norms.pick_rows(hidden, *output_rows, *outputs, &scratch.values)?;
        (*rows, *output_rows) = (*outputs, self.row_numbers.address);
        self.products.norms.pick_rows(&scratch.values, 0, *rows, hidden)
    }

    fn project_logits(
        &mut self,
        hidden: &Tensor,
        outputs: Range<usize>,
        norm: &Norm<Self>,
        head: &Linear<Self>,
        scratch: &mut Normed,
        logits: &mut Tensor,
    ) -> Result<()> {
        if outputs.is_empty() {
            return Ok(());
        }
        let picked = self.staged.output_rows + (outputs.start * size_of::<u32>()) as u64;
        self.products.norms.normalise(hidden, picked, outputs.len(), norm, scratch)?;
        // cuBLASLt would want the bias in float32, like the logits.
        self.products.plain(Product { bias: None, ..Product::of_normed(outputs.len(), scratch, head) }, logits)?;
        head.bias.iter().try_for_each(|bias| self.products.rowwise.bias_logits(logits, outputs.len(), bias))
    }

    fn allow(&mut self, output: usize, mask: &[u32]) -> Result<()> {
        self.sampler.allow(&self.staging, output, mask)
    }

    fn sample(&mut self, logits: &Tensor, outputs: Range<usize>) -> Result<()> {
        self.sampler.sample(&self.staging, logits, outputs, self.last_chosen.address)
    }

    fn sum_rows(&mut self, hidden: &Tensor, norm: &Norm<Self>, rows: &[Range<usize>]) -> Result<Vec<Vec<f32>>> {
        self.products.norms.sum_rows(hidden, norm, rows, &self.rearranger.parcel.buffer, || self.await_device())
    }

    fn all_reduce(&mut self, group: &mut Group, values: &mut Tensor) -> Result<()> {
        group.all_reduce(values, self.staged.rows)
    }

    fn gather_logits(
        &mut self,
        group: &mut Group,
        rows: usize,
        part: &Tensor,
        scratch: &mut Tensor,
        whole: &mut Tensor,
    ) -> Result<()> {
        if rows == 0 {
            return Ok(());
        }
        group.all_gather(part, rows, scratch)?;
        self.products.rowwise.join_columns(scratch, part, rows, whole)
    }

    fn send(&mut self, edge: &mut Group, values: &Tensor) -> Result<()> {
        edge.send(values, self.staged.rows)
    }

    fn receive(&mut self, edge: &mut Group, values: &mut Tensor) -> Result<()> {
        edge.receive(values, self.staged.rows)
    }

    fn finish(&mut self) -> Result<StepTicket> {
        self.staging.finish()
    }

    fn poll(&mut self, step: StepTicket) -> Result<Option<Vec<Sampled>>> {
        let results = self.staging.poll(step)?;
        // Checked afterwards, since a step that lost a peer may end with wrong values.
        self.groups.check()?;
        Ok(results)
    }

    fn take_exchange_time(&mut self) -> Option<ExchangeTime> {
        Some(self.groups.take_time())
    }

    fn graph_sizes(&self) -> Vec<usize> {
        let largest = self.capacity.sequences.min(self.capacity.tokens).min(LARGEST_GRAPH);
        let sizes = [1, 2, 4, 8].into_iter().chain((16..largest).step_by(16));
        sizes.filter(|&size| size < largest).chain([largest]).collect()
    }

    fn capture(&mut self, operations: impl FnOnce(&mut Self) -> Result<()>) -> Result<Graph> {
        self.device.begin_capture()?;
        let recorded = operations(self);
        let graph = self.device.end_capture();
        recorded.and(graph)
    }

    fn replay(&mut self, graph: &Graph) -> Result<()> {
        graph.launch()
    }
}

impl Inspect for CudaBackend {
    fn write_activations(&mut self, buffer: &mut Tensor, values: &[f32]) -> Result<()> {
        buffer.write(values)
    }

    fn read_activations(&mut self, buffer: &Tensor, rows: usize) -> Result<Vec<f32>> {
        buffer.read(rows)
    }

    fn write_logits(&mut self, buffer: &mut Tensor, values: &[f32]) -> Result<()> {
        buffer.write(values)
    }

    fn read_logits(&mut self, buffer: &Tensor, rows: usize) -> Result<Vec<f32>> {
        buffer.read(rows)
    }
}
