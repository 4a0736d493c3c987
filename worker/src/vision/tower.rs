//! Runs any family's tower on a picture or a video, in as many passes as its room demands.

use std::mem::swap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use flotilla_cluster::monitoring::Histogram;
use flotilla_kernels::{HostRows, Linear, RopeShape, SheetAttentionShape, Sheets, Update};
use flotilla_models::{Cutting, MediaShape, TensorRank, Vision};
use flotilla_proto::internal::{Content, Media};

use super::block::{Attentions, Room};
use super::features::{Gathered, parts};
use super::layout::Layout;
use super::pixels;
use super::steps::{Link, Step};
use crate::error::{Result, require};
use crate::loader::Loader;

pub struct Tower<B: Sheets> {
    vision: Rc<Vision>,
    most_rows: usize,
    patches: Linear<B>,
    steps: Vec<Step<B>>,
    /// None on a rank without heads.
    attentions: Option<Attentions<B>>,
    room: Room<B>,
    kept: Option<B::Sheet>,
    /// Where several readouts each fill a part.
    features: Option<B::Sheet>,
    /// Kept between pictures, because fresh pages cost more than the cutting.
    cut_pixels: Vec<u8>,
}

impl<B: Sheets> Tower<B> {
    /// Reserves all that the largest picture needs. `rank` is [`TensorRank::ALONE`] for a whole tower.
    pub fn load(
        backend: &mut B,
        loader: &Loader,
        vision: &Vision,
        rank: TensorRank,
        most_pixels: usize,
    ) -> Result<Self> {
        let (most_rows, widths) = (vision.most_rows(most_pixels), vision.room(rank));
        let attentions = attentions(backend, vision, rank, most_rows)?;
        let steps = vision.tower.steps.iter().map(|step| Step::load(backend, loader, step, vision, rank));
        let steps = steps.collect::<Result<_>>()?;
        let mut sheet = |width| backend.sheet(most_rows, width);
        let (hidden, spare) = (sheet(widths.hidden)?, sheet(widths.hidden)?);
        let room = Room { hidden, spare, wide: sheet(widths.wide)?, narrow: sheet(widths.narrow)?, shape: [0; 2] };
        let kept = (widths.kept > 0).then(|| sheet(widths.kept)).transpose()?;
        let features = (vision.deepstack_layers > 0)
            .then(|| backend.sheet(most_rows / vision.merge_size.pow(2), vision.feature_width()))
            .transpose()?;
        let patches = loader.whole(backend, &vision.tower.patches)?;
        let vision = Rc::new(vision.clone());
        Ok(Self { vision, most_rows, patches, steps, attentions, room, kept, features, cut_pixels: Vec::new() })
    }

    /// A GPU chooses and loads its kernels on first use. The CPU would only be kept busy.
    pub fn warm_up(&mut self, backend: &mut B, group: Option<&mut B::Group>) -> Result<()> {
        let side = self.vision.tile_size().unwrap_or(16 * self.vision.cell_size());
        let shape = MediaShape { frames: 1, height: side, width: side };
        if backend.memory()?.is_none() || self.vision.piece_rows(shape) > self.most_rows {
            return Ok(());
        }
        let vision = &Rc::clone(&self.vision);
        let layout = Layout::new(vision, shape, 0..1);
        pixels::cut(vision, shape, &vec![0; vision.pixel_bytes(shape)], &layout.rows, &mut self.cut_pixels);
        Ok(self.pass(backend, group, &layout, &[[0.0; 256]; 3]).map(drop)?)
    }

    /// `group` is present if the tower is split. Each of its ranks gets all the features.
    pub fn encode(
        &mut self,
        backend: &mut B,
        mut group: Option<&mut B::Group>,
        media: &Media,
        bytes: &[u8],
        times: Option<&Histogram>,
    ) -> Result<Content> {
        let (began, vision) = (Instant::now(), &Rc::clone(&self.vision));
        let (shape, levels) = (pixels::shape_of(vision, media)?, pixels::levels(vision, media)?);
        let (rows, most, given) = (vision.piece_rows(shape), self.most_rows, bytes.len());
        require!(rows <= most, "{shape:?} has {rows} patches in a frame, and there is room for {most}");
        require!(given == vision.pixel_bytes(shape), "{given} bytes are not the pixels of {shape:?}");

        let (mut features, mut cutting) = (Gathered::default(), Duration::ZERO);
        for pieces in parts(0..vision.pieces(shape), most / rows) {
            let start = Instant::now();
            let layout = Layout::new(vision, shape, pieces);
            pixels::cut(vision, shape, bytes, &layout.rows, &mut self.cut_pixels);
            cutting += start.elapsed();
            features.push(self.pass(backend, group.as_deref_mut(), &layout, &levels)?);
        }
        let time = began.elapsed();
        times.inspect(|times| times.observe(time));
        let [tower_ms, cutting_ms] = [time, cutting].map(|time| time.as_secs_f64() * 1e3);
        let MediaShape { frames, height, width } = shape;
        tracing::debug!(width, height, frames, tower_ms, cutting_ms, "encoded a picture");
        Ok(features.content())
    }

    /// Takes the pixels that have been cut for this layout to features.
    fn pass(
        &mut self,
        backend: &mut B,
        mut group: Option<&mut B::Group>,
        layout: &Layout<'_>,
        levels: &[[f32; 256]; 3],
    ) -> flotilla_kernels::Result<HostRows> {
        let (room, tower) = (&mut self.room, &self.vision.tower);
        backend.load_pixels(&self.cut_pixels, tower.patches.weight.columns, levels, &mut room.wide)?;
        backend.project_sheet(&room.wide, &self.patches, Update::Replace, &mut room.hidden)?;
        if let Some(taps) = layout.spread() {
            backend.mix_rows(&room.hidden, &taps, 1, Update::Replace, &mut room.spare)?;
            swap(&mut room.hidden, &mut room.spare);
        }
        room.shape = [layout.unpadded_rows(), tower.width];
        if let Some(Attentions { whole, windowed, .. }) = &mut self.attentions {
            let positions = layout.positions();
            backend.arrange(whole, &layout.segments, &positions)?;
            windowed.iter_mut().try_for_each(|windowed| backend.arrange(windowed, &layout.windows, &positions))?;
        }

        let mut result = None;
        for step in &self.steps {
            match step {
                Step::Add { table, index, share } => {
                    let mut taps = layout.lookups(*index, room.shape[0]);
                    taps.iter_mut().for_each(|tap| tap.weight *= share);
                    backend.mix_rows(table, &taps, taps.len() / room.shape[0], Update::Add, &mut room.hidden)?;
                }
                Step::Normalise(norm) => {
                    backend.normalise_sheet(&room.hidden, norm, &mut room.spare)?;
                    swap(&mut room.hidden, &mut room.spare);
                }
                Step::Pad => {
                    backend.mix_rows(&room.hidden, &layout.padded(), 1, Update::Replace, &mut room.spare)?;
                    swap(&mut room.hidden, &mut room.spare);
                    room.shape[0] = layout.rows.len();
                }
                Step::Block(block) => block.run(backend, room, self.attentions.as_ref(), group.as_deref_mut())?,
                Step::Keep(columns) => {
                    self.kept.iter_mut().try_for_each(|kept| backend.place_columns(&room.hidden, *columns, kept))?;
                }
                Step::Read(chain, columns) => {
                    let source = self.kept.as_ref().unwrap_or(&room.hidden);
                    backend.mix_rows(source, &layout.counted, 1, Update::Replace, &mut room.wide)?;
                    let part = read_out(backend, chain, &mut room.wide, &mut room.narrow)?;
                    match &mut self.features {
                        Some(features) => backend.place_columns(part, *columns, features)?,
                        None => result = Some(backend.read_sheet(part)?),
                    }
                }
            }
        }
        result.map_or_else(|| backend.read_sheet(self.features.as_ref().expect("a tower has a readout")), Ok)
    }
}

/// Starts from `current`, and returns whichever of the two has the result.
fn read_out<'a, B: Sheets>(
    backend: &mut B,
    chain: &[Link<B>],
    mut current: &'a mut B::Sheet,
    mut next: &'a mut B::Sheet,
) -> flotilla_kernels::Result<&'a B::Sheet> {
    for link in chain {
        match link {
            Link::Reshape(width) => backend.reshape(current, *width)?,
            Link::Activate(activation) => backend.activate(current, *activation)?,
            Link::Normalise(norm) => backend.normalise_sheet(current, norm, next)?,
            Link::Project(linear) => backend.project_sheet(current, linear, Update::Replace, next)?,
        }
        if matches!(link, Link::Normalise(_) | Link::Project(_)) {
            swap(&mut current, &mut next);
        }
    }
    Ok(current)
}

fn attentions<B: Sheets>(
    backend: &mut B,
    vision: &Vision,
    rank: TensorRank,
    most_rows: usize,
) -> Result<Option<Attentions<B>>> {
    let (heads, head_size) = (rank.tower_heads(&vision.tower).len(), vision.tower.head_size());
    if heads == 0 {
        return Ok(None);
    }
    let shape = SheetAttentionShape { heads, head_size, scale: (head_size as f32).sqrt().recip(), most_rows };
    let has_windows = matches!(vision.cutting, Cutting::Grid { window: Some(_) });
    // The longest side is that of a frame one cell high.
    let positions = vision.tile_size().map_or(most_rows / vision.merge_size, |size| size / vision.patch_size + 1);
    let rope = vision.tower.rope.map(|rope| {
        backend.rope(RopeShape { size: head_size, axes: &rope.axes(head_size) }, &rope.table(head_size, positions))
    });
    Ok(Some(Attentions {
        rope: rope.transpose()?,
        whole: backend.sheet_attention(shape)?,
        windowed: has_windows.then(|| backend.sheet_attention(shape)).transpose()?,
    }))
}
