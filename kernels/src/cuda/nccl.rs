//! Groups over NCCL. Communicators do not block, so every wait has a deadline and a group can be aborted.

use std::ffi::{CStr, c_char, c_int};
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::rc::{Rc, Weak};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};

use super::abort::{Abortable, Aborted};
use super::device::Device;
use super::libraries;
use super::memory::Address;
use super::stopwatch::{Stopwatch, Traffic};
use super::tensors::Tensor;
use crate::cpu::Interrupt;
use crate::{Dtype, Error, ExchangeTime, Result};

const CALL_DEADLINE: Duration = Duration::from_secs(120);
const ABORT_DEADLINE: Duration = Duration::from_secs(15);

/// A plain number, since a newer NCCL may return one that an enum lacks.
type Status = c_int;
const SUCCESS: Status = 0;
const IN_PROGRESS: Status = 7;

type Transfer = unsafe extern "C" fn(Address, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> Status;

/// cudarc's own loader never tries `libnccl.so.2`, the only name in a runtime install.
struct Api {
    unique_id: unsafe extern "C" fn(*mut ncclUniqueId) -> Status,
    init: unsafe extern "C" fn(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut ncclConfig_t) -> Status,
    async_error: unsafe extern "C" fn(ncclComm_t, *mut Status) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    last_error: unsafe extern "C" fn(ncclComm_t) -> *const c_char,
    abort: unsafe extern "C" fn(ncclComm_t) -> Status,
    all_reduce:
        unsafe extern "C" fn(Address, Address, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> Status,
    all_gather: unsafe extern "C" fn(Address, Address, usize, ncclDataType_t, ncclComm_t, CUstream) -> Status,
    send: Transfer,
    receive: Transfer,
    begin_batch: unsafe extern "C" fn() -> Status,
    end_batch: unsafe extern "C" fn() -> Status,
}

impl Api {
    fn get() -> Result<&'static Self> {
        static API: OnceLock<Api> = OnceLock::new();
        fn symbol<F: Copy>(name: &str) -> Result<F> {
            // SAFETY: each field of `Api` has the signature that nccl.h gives its symbol.
            let symbol = unsafe { libraries::NCCL.load()?.get::<F>(name.as_bytes()) };
            symbol.map(|symbol| *symbol).map_err(|_| Error::Unavailable(format!("this NCCL lacks {name}; upgrade it")))
        }
        let api = Self {
            unique_id: symbol("ncclGetUniqueId")?,
            init: symbol("ncclCommInitRankConfig")?,
            async_error: symbol("ncclCommGetAsyncError")?,
            error_string: symbol("ncclGetErrorString")?,
            last_error: symbol("ncclGetLastError")?,
            abort: symbol("ncclCommAbort")?,
            all_reduce: symbol("ncclAllReduce")?,
            all_gather: symbol("ncclAllGather")?,
            send: symbol("ncclSend")?,
            receive: symbol("ncclRecv")?,
            begin_batch: symbol("ncclGroupStart")?,
            end_batch: symbol("ncclGroupEnd")?,
        };
        Ok(API.get_or_init(|| api))
    }

    fn failure(&self, status: Status) -> Error {
        // SAFETY: both return strings that NCCL owns, and the last error is not a communicator's.
        let [kind, detail] =
            unsafe { [(self.error_string)(status), (self.last_error)(null_mut())].map(|text| CStr::from_ptr(text)) };
        Error::Collective(format!("NCCL failed: {} {}", kind.to_string_lossy(), detail.to_string_lossy()).trim().into())
    }
}

/// What each rank must set where several share one GPU, which NCCL allows only between hosts.
pub fn shared_device_env(rank: usize) -> Vec<(String, String)> {
    let host = format!("flotilla-rank-{rank}");
    [("NCCL_HOSTID", host.as_str()), ("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .into()
}

pub fn new_ticket() -> Result<Vec<u8>> {
    let (api, mut id) = (Api::get()?, ncclUniqueId { internal: [0; 128] });
    // SAFETY: NCCL only writes the id.
    match unsafe { (api.unique_id)(&mut id) } {
        SUCCESS => Ok(bytemuck::cast_slice(&id.internal).to_vec()),
        status => Err(api.failure(status)),
    }
}

fn non_blocking_config() -> ncclConfig_t {
    const UNSET: c_int = c_int::MIN;
    ncclConfig_t {
        size: size_of::<ncclConfig_t>(),
        magic: 0xcafe_beef,
        version: 22800,
        blocking: 0,
        cgaClusterSize: UNSET,
        minCTAs: UNSET,
        maxCTAs: UNSET,
        netName: null(),
        splitShare: UNSET,
        trafficClass: UNSET,
        commName: null(),
        collnetEnable: UNSET,
        CTAPolicy: UNSET,
        shrinkShare: UNSET,
        nvlsCTAs: UNSET,
        nChannelsPerNetPeer: UNSET,
        nvlinkCentricSched: UNSET,
    }
}

/// The rows that go to one rank, and those that come from it.
pub struct Swap {
    pub rank: usize,
    pub sent: Range<usize>,
    pub received: Range<usize>,
}

fn data_type(tensor: &Tensor) -> ncclDataType_t {
    match tensor.dtype {
        Dtype::Bf16 => ncclDataType_t::ncclBfloat16,
        Dtype::F16 => ncclDataType_t::ncclFloat16,
        Dtype::F32 => ncclDataType_t::ncclFloat32,
    }
}

fn elements(tensor: &Tensor, rows: usize) -> usize {
    assert!(rows <= tensor.rows);
    rows * tensor.stride
}

struct Communicator {
    api: &'static Api,
    /// The address of an `ncclComm_t`.
    handle: Abortable<usize>,
    device: Rc<Device>,
}

impl Communicator {
    fn with_handle(&self, call: impl FnOnce(ncclComm_t) -> Status) -> Result<Status> {
        let status = self.handle.with(|&handle| call(handle as ncclComm_t));
        status.ok_or_else(|| Error::Collective("the group was aborted".into()))
    }

    fn status(&self) -> Result<Status> {
        let mut status = SUCCESS;
        // SAFETY: the communicator is alive.
        let asked = self.with_handle(|handle| unsafe { (self.api.async_error)(handle, &mut status) })?;
        Ok(if asked == SUCCESS { status } else { asked })
    }

    fn check(&self) -> Result<()> {
        match self.status()? {
            SUCCESS | IN_PROGRESS => Ok(()),
            status => Err(self.api.failure(status)),
        }
    }

    /// Waits until a call has been queued, so that later work is ordered after it.
    fn settle(&self, mut status: Status) -> Result<()> {
        let started = Instant::now();
        while status == IN_PROGRESS {
            match started.elapsed() {
                waited if waited > CALL_DEADLINE => {
                    return Err(Error::Collective(format!("NCCL did not reach its peers in {CALL_DEADLINE:?}")));
                }
                waited if waited > Duration::from_millis(2) => std::thread::sleep(Duration::from_millis(1)),
                _ => std::thread::yield_now(),
            }
            status = self.status()?;
        }
        if status == SUCCESS { Ok(()) } else { Err(self.api.failure(status)) }
    }
}

/// Every group of one device, until its abort has ended.
pub struct Groups {
    device: Rc<Device>,
    /// While it is raised, every group is aborted.
    pub interrupt: Interrupt,
    joined: Vec<(Weak<Communicator>, Aborted)>,
    /// Made with the first group.
    stopwatch: Option<Rc<Stopwatch>>,
}

impl Groups {
    pub fn new(device: &Rc<Device>) -> Self {
        Self { device: device.clone(), interrupt: Interrupt::default(), joined: Vec::new(), stopwatch: None }
    }

    pub fn join(&mut self, ticket: &[u8], rank: usize, ranks: usize) -> Result<Group> {
        self.await_aborts()?;
        let stopwatch = self.stopwatch.clone().map_or_else(|| Stopwatch::new(&self.device).map(Rc::new), Ok)?;
        self.stopwatch = Some(stopwatch.clone());
        let internal = bytemuck::cast_slice(ticket).try_into();
        let id = ncclUniqueId { internal: internal.map_err(|_| Error::Collective("the ticket is not NCCL's".into()))? };
        let (api, mut handle, mut config) = (Api::get()?, null_mut(), non_blocking_config());
        // SAFETY: NCCL copies the config, and writes the handle before it returns.
        let status = unsafe { (api.init)(&mut handle, ranks as c_int, id, rank as c_int, &mut config) };
        if handle.is_null() {
            return Err(api.failure(status));
        }
        // SAFETY: nothing uses the communicator once its abort has begun.
        let abort = |handle: usize| _ = unsafe { (api.abort)(handle as ncclComm_t) };
        let (handle, aborted) = Abortable::new(handle as usize, self.interrupt.clone(), abort);
        let communicator = Rc::new(Communicator { api, handle, device: self.device.clone() });
        self.joined.push((Rc::downgrade(&communicator), aborted));
        communicator.settle(status)?;
        Ok(Group { communicator, stopwatch, rank, ranks })
    }

    pub fn take_time(&self) -> ExchangeTime {
        self.stopwatch.as_deref().map(Stopwatch::take).unwrap_or_default()
    }

    /// Fails once a group has lost a peer, or has been interrupted.
    pub fn check(&self) -> Result<()> {
        self.joined.iter().filter_map(|(communicator, _)| communicator.upgrade()).try_for_each(|it| it.check())
    }

    /// Those of the groups that have been dropped. After an error, only the end of the process frees the device.
    fn await_aborts(&mut self) -> Result<()> {
        let mut dropped = self.joined.extract_if(.., |(communicator, _)| communicator.strong_count() == 0);
        match dropped.all(|(_, aborted)| aborted.comes_within(ABORT_DEADLINE)) {
            true => Ok(()),
            false => Err(Error::Device(format!("NCCL did not abort in {ABORT_DEADLINE:?}"))),
        }
    }
}

impl Drop for Groups {
    fn drop(&mut self) {
        if let Err(error) = self.await_aborts() {
            tracing::error!("{error}; exiting");
            std::process::abort();
        }
    }
}

/// Dropping it begins its abort, which ends once no graph that used it is left.
pub struct Group {
    communicator: Rc<Communicator>,
    stopwatch: Rc<Stopwatch>,
    pub(super) rank: usize,
    ranks: usize,
}

impl Group {
    fn call(&self, traffic: Traffic, call: impl FnOnce(&Api, ncclComm_t, CUstream) -> Status) -> Result<()> {
        let communicator @ Communicator { api, device, .. } = &*self.communicator;
        self.stopwatch.time(traffic, || {
            communicator.settle(communicator.with_handle(|handle| call(api, handle, device.fenced_stream()))?)
        })
    }

    pub(super) fn all_reduce(&self, values: &Tensor, rows: usize) -> Result<()> {
        let (at, count, kind) = (values.address(), elements(values, rows), data_type(values));
        // SAFETY: the tensor holds that many elements.
        self.call(Traffic::Collective, |api, handle, stream| unsafe {
            (api.all_reduce)(at, at, count, kind, ncclRedOp_t::ncclSum, handle, stream)
        })
    }

    pub(super) fn all_gather(&self, part: &Tensor, rows: usize, gathered: &Tensor) -> Result<()> {
        let (count, kind) = (elements(part, rows), data_type(part));
        assert!(count * self.ranks <= elements(gathered, gathered.rows));
        // SAFETY: both sizes were checked above.
        self.call(Traffic::Collective, |api, handle, stream| unsafe {
            (api.all_gather)(part.address(), gathered.address(), count, kind, handle, stream)
        })
    }

    /// Sends rows of `from` to each of these ranks, and receives rows of `to` from it.
    pub(super) fn all_to_all(&self, from: &Tensor, to: &Tensor, swaps: impl Iterator<Item = Swap>) -> Result<()> {
        let span = |tensor: &Tensor, rows: Range<usize>| {
            (tensor.row_address(rows.start), elements(tensor, rows.end) - elements(tensor, rows.start))
        };
        // SAFETY: the tensors hold those rows, and the batch is ended whatever its calls return.
        self.call(Traffic::Collective, |api, handle, stream| unsafe {
            let mut statuses = vec![(api.begin_batch)()];
            for Swap { rank, sent, received } in swaps {
                for (transfer, (at, count)) in [(api.send, span(from, sent)), (api.receive, span(to, received))] {
                    statuses.push(transfer(at, count, data_type(from), rank as c_int, handle, stream));
                }
            }
            let ended = (api.end_batch)();
            statuses.into_iter().find(|status| ![SUCCESS, IN_PROGRESS].contains(status)).unwrap_or(ended)
        })
    }

    pub(super) fn send(&self, values: &Tensor, rows: usize) -> Result<()> {
        let (count, kind) = (elements(values, rows), data_type(values));
        // SAFETY: the tensor holds that many elements.
        self.call(Traffic::Pipeline, |api, handle, stream| unsafe {
            (api.send)(values.address(), count, kind, 1, handle, stream)
        })
    }

    pub(super) fn receive(&self, values: &Tensor, rows: usize) -> Result<()> {
        let (count, kind) = (elements(values, rows), data_type(values));
        // SAFETY: the tensor holds that many elements.
        self.call(Traffic::Pipeline, |api, handle, stream| unsafe {
            (api.receive)(values.address(), count, kind, 0, handle, stream)
        })
    }
}
