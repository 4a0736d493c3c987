//! A back end that computes nothing, but queues and captures as a GPU does, and writes down what it is asked.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use flotilla_kernels::*;

#[derive(Clone, Default)]
pub struct Recorder {
    log: Arc<Mutex<Vec<String>>>,
    /// While set, no step finishes.
    pub busy: Arc<AtomicBool>,
    pub panics: Arc<AtomicBool>,
    pub faults: Arc<AtomicBool>,
    pub loads_slowly: Arc<AtomicBool>,
    outputs: Vec<usize>,
}

/// Writes down its own end.
pub struct Handle(&'static str, Recorder);

impl Drop for Handle {
    fn drop(&mut self) {
        self.1.note(format!("drop_{}", self.0)).unwrap();
    }
}

impl Recorder {
    fn note(&self, entry: impl Into<String>) -> Result<()> {
        self.log.lock().unwrap().push(entry.into());
        Ok(())
    }

    fn handle(&self, kind: &'static str, entry: impl Into<String>) -> Result<Handle> {
        self.note(entry).map(|()| Handle(kind, self.clone()))
    }

    pub fn take_log(&self) -> String {
        std::mem::take(&mut *self.log.lock().unwrap()).join(" ")
    }

    pub fn count(&self, entry: &str) -> usize {
        self.log.lock().unwrap().iter().filter(|other| *other == entry).count()
    }
}

#[rustfmt::skip]
impl Backend for Recorder {
    type Matrix = ();
    type Vector = ();
    type Adapters = ();
    type Activations = ();
    type Normed = ();
    type Logits = ();
    type Rope = ();
    type Attention = ();
    type KvPool = ();
    type Delta = ();
    type StatePool = ();
    type Experts = ();
    type Router = ();
    type Invitation = ();
    type Group = Handle;
    type Graph = Handle;

    const STEPS_IN_FLIGHT: usize = 2;

    fn memory(&self) -> Result<Option<Memory>> { Ok(Some(Memory { total: 8 << 30, free: 7 << 30, held: 1 << 30 })) }
    fn matrix(&mut self, _: usize, _: &[WeightBlock<'_>]) -> Result<()> {
        if self.loads_slowly.load(Ordering::SeqCst) {
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
        self.note("matrix")
    }
    fn expect_drafts(&mut self, _: usize) {}
    fn scale_cache(&mut self, _: &mut (), _: CacheScales) {}
    fn add_counts(&mut self, slot: Slot, _: &[u32]) -> Result<()> { self.note(format!("add_counts({})", slot.0)) }
    fn copy_rows(&mut self, _: &(), _: RowOrder, _: Option<&Norm<Self>>, _: &mut (), _: usize) -> Result<()> {
        self.note("copy_rows")
    }
    fn adapters(&mut self, _: AdapterShape) -> Result<()> { Ok(()) }
    fn load_adapter(&mut self, _: &mut (), _: AdapterSlot, _: &[Option<LowRank<'_>>]) -> Result<()> { Ok(()) }
    fn vector(&mut self, _: &[f32]) -> Result<()> { Ok(()) }
    fn activations(&mut self, _: usize) -> Result<()> { Ok(()) }
    fn normed(&mut self, _: usize) -> Result<()> { Ok(()) }
    fn logits(&mut self, _: usize) -> Result<()> { Ok(()) }
    fn rope(&mut self, _: RopeShape<'_>, _: &[f32]) -> Result<()> { Ok(()) }
    fn attention(&mut self, _: AttentionShape) -> Result<()> { self.note("attention") }
    fn latent_attention(&mut self, _: LatentShape) -> Result<()> { self.note("latent_attention") }
    fn experts(&mut self, shape: ExpertShape) -> Result<()> { self.note(format!("slots({})", shape.slots)) }
    fn load_expert(&mut self, _: &mut (), _: usize, _: ExpertWeights<'_>) -> Result<()> { self.note("expert") }
    fn router(&mut self, _: &(), _: (), _: Option<&[f32]>) -> Result<()> { Ok(()) }
    fn place_experts(&mut self, _: &mut (), _: &[Option<HeldExpert>]) -> Result<()> { self.note("place") }
    fn expert_counts(&mut self, _: &()) -> Result<ExpertCounts> { Ok(ExpertCounts::default()) }
    fn page_bytes(&self, _: &()) -> usize { 1 << 20 }
    fn kv_pool(&mut self, _: &(), pages: usize) -> Result<()> { self.note(format!("pool({pages})")) }
    fn delta(&mut self, _: DeltaShape) -> Result<()> { self.note("delta") }
    fn state_bytes(&self, _: &()) -> usize { 1 << 20 }
    fn state_pool(&mut self, _: &(), states: usize) -> Result<()> { self.note(format!("states({states})")) }
    fn copy_state(&mut self, _: &mut (), from: StateId, to: StateId) -> Result<()> {
        self.note(format!("copy({}, {})", from.0, to.0))
    }
    fn invite(&mut self) -> Result<((), Vec<u8>)> { Ok(((), vec![1])) }
    fn host(&mut self, _: (), ranks: usize) -> Result<Handle> { self.handle("group", format!("host({ranks})")) }
    fn join(&mut self, _: &[u8], rank: usize, ranks: usize) -> Result<Handle> {
        self.handle("group", format!("join({rank}/{ranks})"))
    }
    fn reset_counts(&mut self, slot: Slot, _: &[u32], _: &[u32]) -> Result<()> {
        self.note(format!("counts({})", slot.0))
    }
    fn begin(&mut self, batch: &Batch<'_>) -> Result<()> {
        assert!(!self.panics.load(Ordering::SeqCst), "as ordered");
        self.outputs.push(batch.outputs.len());
        let spans: Vec<_> = batch.spans.iter().map(Span::tokens).collect();
        let rows: Vec<_> = batch.outputs.iter().map(|output| output.row).collect();
        self.note(format!("begin({spans:?}, {rows:?}, {})", batch.graph_size.unwrap_or(0)))
    }
    fn embed(&mut self, _: &(), _: usize, _: f32, _: &mut ()) -> Result<()> { self.note("embed") }
    fn overlay(&mut self, _: &[Overlay<'_>], _: Update, _: &mut ()) -> Result<()> { self.note("overlay") }
    fn normalise(&mut self, _: &(), _: &Norm<Self>, _: &mut ()) -> Result<()> { self.note("normalise") }
    fn project(&mut self, _: &(), _: &Linear<Self>, _: &mut ()) -> Result<()> { self.note("project") }
    fn project_gated(&mut self, _: &(), _: &Linear<Self>, _: Gate, _: &mut (), _: &mut ()) -> Result<()> {
        self.note("gated")
    }
    fn project_residual(&mut self, _: &(), _: &Linear<Self>, residual: Residual<'_, Self>) -> Result<()> {
        self.note(if residual.next.is_some() { "residual+norm" } else { "residual" })
    }
    fn normalise_wide(&mut self, _: &mut (), _: &[WideNorm<Self>; 2], _: Option<&mut Handle>) -> Result<()> {
        self.note("normalise_wide")
    }
    fn clamp(&mut self, _: &mut (), _: f32) -> Result<()> { self.note("clamp") }
    fn attend_latent(
        &mut self, _: &(), _: &(), _: &Expansion<Self>, _: LatentInputs<'_, Self>, _: &mut (), _: &mut (),
    ) -> Result<()> { self.note("attend_latent") }
    fn attend_cross(&mut self, _: &(), _: Option<&Norm<Self>>, _: &mut (), _: &(), _: &mut ()) -> Result<()> {
        self.note("attend_cross")
    }
    fn mask_unfed(&mut self, _: &mut ()) -> Result<()> { self.note("mask_unfed") }
    fn recur(&mut self, _: &(), _: &DeltaWeights<Self>, _: &mut (), _: &mut (), _: &mut ()) -> Result<()> {
        self.note("recur")
    }
    fn run_experts(&mut self, _: &mut (), _: &mut (), _: &(), exchange: Option<Exchange<'_, Self>>) -> Result<()> {
        self.note(format!("experts({:?})", exchange.map_or(&[][..], |exchange| exchange.rows)))
    }
    fn add_experts(&mut self, _: &mut (), _: Option<(&(), &Linear<Self>)>, _: Residual<'_, Self>) -> Result<()> {
        self.note("add_experts")
    }
    fn attend(
        &mut self, _: &(), _: Option<&()>, _: Option<(&Norm<Self>, &Norm<Self>)>, _: &mut (), _: &mut (), _: &mut (),
    ) -> Result<()> { self.note("attend") }
    fn keep_output_rows(&mut self, _: &mut (), _: &mut ()) -> Result<()> { self.note("keep_outputs") }
    fn project_logits(
        &mut self, _: &(), outputs: Range<usize>, _: &Norm<Self>, _: &Linear<Self>, _: &mut (), _: &mut (),
    ) -> Result<()> { self.note(format!("logits({outputs:?})")) }
    fn allow(&mut self, output: usize, _: &[u32]) -> Result<()> { self.note(format!("allow({output})")) }
    fn sum_rows(&mut self, _: &(), _: &Norm<Self>, rows: &[Range<usize>]) -> Result<Vec<Vec<f32>>> {
        self.note(format!("sum({rows:?})")).map(|()| vec![Vec::new(); rows.len()])
    }
    fn sample(&mut self, _: &(), outputs: Range<usize>) -> Result<()> { self.note(format!("sample({outputs:?})")) }
    fn all_reduce(&mut self, _: &mut Handle, _: &mut ()) -> Result<()> { self.note("all_reduce") }
    fn gather_logits(&mut self, _: &mut Handle, rows: usize, _: &(), _: &mut (), _: &mut ()) -> Result<()> {
        self.note(format!("gather({rows})"))
    }
    fn send(&mut self, _: &mut Handle, _: &()) -> Result<()> { self.note("send") }
    fn receive(&mut self, _: &mut Handle, _: &mut ()) -> Result<()> { self.note("receive") }
    fn finish(&mut self) -> Result<StepTicket> {
        self.note("finish").map(|()| StepTicket(self.outputs.len() as u64 - 1))
    }
    fn poll(&mut self, step: StepTicket) -> Result<Option<Vec<Sampled>>> {
        if self.faults.load(Ordering::SeqCst) {
            return Err(Error::Device("an illegal address".into()));
        }
        Ok((!self.busy.load(Ordering::SeqCst)).then(|| vec![Sampled::default(); self.outputs[step.0 as usize]]))
    }
    fn graph_sizes(&self) -> Vec<usize> { vec![1, 4] }
    fn capture(&mut self, operations: impl FnOnce(&mut Self) -> Result<()>) -> Result<Handle> {
        self.note("{").and(operations(self)).and(self.handle("graph", "}"))
    }
    fn replay(&mut self, _: &Handle) -> Result<()> { self.note("replay") }
}

#[rustfmt::skip]
impl Sheets for Recorder {
    type Sheet = ();
    type SheetAttention = ();

    fn sheet(&mut self, _: usize, _: usize) -> Result<()> { Ok(()) }
    fn sheet_attention(&mut self, _: SheetAttentionShape) -> Result<()> { Ok(()) }
    fn clear_sheet(&mut self, _: usize, _: usize, _: &mut ()) -> Result<()> { Ok(()) }
    fn load_sheet(&mut self, _: StoredBlock<'_>, _: usize, _: &mut ()) -> Result<()> { Ok(()) }
    fn load_pixels(&mut self, _: &[u8], _: usize, _: &[[f32; 256]; 3], _: &mut ()) -> Result<()> { self.note("pixels") }
    fn read_sheet(&mut self, _: &()) -> Result<HostRows> {
        self.note("read_sheet").map(|()| HostRows { dtype: Dtype::F32, width: 1, bytes: Vec::new() })
    }
    fn reshape(&mut self, _: &mut (), _: usize) -> Result<()> { Ok(()) }
    fn mix_rows(&mut self, _: &(), _: &[Tap], _: usize, _: Update, _: &mut ()) -> Result<()> { Ok(()) }
    fn place_columns(&mut self, _: &(), _: Columns, _: &mut ()) -> Result<()> { Ok(()) }
    fn add_sheet(&mut self, _: &(), _: &mut ()) -> Result<()> { Ok(()) }
    fn normalise_sheet(&mut self, _: &(), _: &Norm<Self>, _: &mut ()) -> Result<()> { Ok(()) }
    fn project_sheet(&mut self, _: &(), _: &Linear<Self>, _: Update, _: &mut ()) -> Result<()> { Ok(()) }
    fn activate(&mut self, _: &mut (), _: Activation) -> Result<()> { Ok(()) }
    fn gate_sheet(&mut self, _: &(), _: Activation, _: &mut ()) -> Result<()> { Ok(()) }
    fn arrange(&mut self, _: &mut (), _: &[Segment], _: &[[u32; 3]]) -> Result<()> { Ok(()) }
    fn attend_sheet(&mut self, _: &(), _: Option<&()>, _: &mut (), _: &mut ()) -> Result<()> { Ok(()) }
    fn store_cross(
        &mut self, _: &(), _: Option<&Norm<Self>>, _: &(), _: usize, _: &[PageId], _: &mut (),
    ) -> Result<()> { self.note("store_cross") }
    fn reduce_sheet(&mut self, _: &mut Handle, _: &mut ()) -> Result<()> { self.note("reduce_sheet") }
    fn send_sheet(&mut self, _: &mut Handle, _: &()) -> Result<()> { self.note("send_sheet") }
    fn receive_sheet(&mut self, _: &mut Handle, _: usize, _: usize, _: &mut ()) -> Result<()> {
        self.note("receive_sheet")
    }
}
