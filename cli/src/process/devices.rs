//! Finds the devices that `--device` names, and gives each worker one.

use anyhow::{Context, bail, ensure};
use flotilla_coordinator::planner::Devices;
use flotilla_kernels::cuda::{self, DeviceInfo};
use flotilla_worker::Device;

use crate::flags::DeviceChoice;

/// Beyond this, a layout is a slip of the finger that would swamp the machine with processes.
const MOST_WORKERS: usize = 256;

pub struct Machine {
    pub devices: Devices,
    /// The ordinal of each entry in `devices`; empty on the CPU.
    ordinals: Vec<usize>,
}

/// One worker's place on this machine.
pub struct Seat {
    pub device: Device,
    /// Workers on this device, this one included.
    pub device_sharers: usize,
    pub environment: Vec<(String, String)>,
}

impl Machine {
    const CPU: Self = Self { devices: Devices::Cpu, ordinals: Vec::new() };

    pub async fn find(choice: &DeviceChoice) -> anyhow::Result<Self> {
        let choice = choice.clone();
        tokio::task::spawn_blocking(move || Self::find_blocking(&choice)).await?
    }

    /// A seat on each device that was named or found.
    pub fn every_seat(&self, choice: &DeviceChoice) -> anyhow::Result<Vec<Seat>> {
        self.seats(if let DeviceChoice::Cpu(count) = choice { *count } else { self.ordinals.len().max(1) })
    }

    /// This may load the GPU driver.
    fn find_blocking(choice: &DeviceChoice) -> anyhow::Result<Self> {
        match choice {
            DeviceChoice::Cpu(_) => Ok(Self::CPU),
            DeviceChoice::Auto => Ok(gpus().map(|gpus| Self::with_any_of(&gpus)).unwrap_or_else(|error| {
                tracing::info!("using the CPU: {error:#}");
                Self::CPU
            })),
            DeviceChoice::Cuda => Ok(Self::with_any_of(&required_gpus()?)),
            DeviceChoice::CudaOrdinals(ordinals) => Self::with_all_of(ordinals, &required_gpus()?),
        }
    }

    fn with_any_of(gpus: &[DeviceInfo]) -> Self {
        Self {
            devices: Devices::AnyOf(gpus.iter().map(|gpu| gpu.total_bytes as u64).collect()),
            ordinals: gpus.iter().map(|gpu| gpu.ordinal).collect(),
        }
    }

    fn with_all_of(ordinals: &[usize], gpus: &[DeviceInfo]) -> anyhow::Result<Self> {
        let memory = ordinals.iter().map(|&ordinal| match gpus.iter().find(|gpu| gpu.ordinal == ordinal) {
            Some(gpu) => Ok(gpu.total_bytes as u64 / sharers(ordinals, ordinal) as u64),
            None => {
                let found: Vec<_> = gpus.iter().map(|gpu| format!("cuda:{} ({})", gpu.ordinal, gpu.name)).collect();
                bail!("--device names cuda:{ordinal}, but this machine has only {}", found.join(", "))
            }
        });
        Ok(Self { devices: Devices::AllOf(memory.collect::<anyhow::Result<_>>()?), ordinals: ordinals.to_vec() })
    }

    pub fn seats(&self, workers: usize) -> anyhow::Result<Vec<Seat>> {
        ensure!(
            workers <= MOST_WORKERS,
            "--tp (or --ep, if larger) × --pp × --dp, with any --encoders, is {workers} workers; a machine runs at most {MOST_WORKERS}"
        );
        let shares_a_gpu = self.ordinals.iter().any(|&ordinal| sharers(&self.ordinals, ordinal) > 1);
        let seat = |index: usize| {
            let (device, device_sharers) = match self.ordinals.get(index) {
                Some(&ordinal) => (Device::Cuda(ordinal), sharers(&self.ordinals, ordinal)),
                None => (Device::Cpu, workers),
            };
            Seat {
                device,
                device_sharers,
                environment: if shares_a_gpu { cuda::shared_device_env(index) } else { Vec::new() },
            }
        };
        Ok((0..workers).map(seat).collect())
    }
}

fn sharers(ordinals: &[usize], ordinal: usize) -> usize {
    ordinals.iter().filter(|&&other| other == ordinal).count()
}

fn gpus() -> anyhow::Result<Vec<DeviceInfo>> {
    let gpus = cuda::devices()?;
    ensure!(!gpus.is_empty(), "the CUDA driver sees no GPU");
    Ok(gpus)
}

fn required_gpus() -> anyhow::Result<Vec<DeviceInfo>> {
    gpus().context("--device cuda needs an NVIDIA GPU and its driver (--device cpu runs without)")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_gpus() -> Vec<DeviceInfo> {
        (0..2).map(|ordinal| DeviceInfo { ordinal, name: "Test".into(), total_bytes: 800 }).collect()
    }

    #[test]
    fn a_gpu_named_twice_is_shared() {
        let machine = Machine::with_all_of(&[1, 1, 0], &two_gpus()).unwrap();
        assert_eq!(machine.devices, Devices::AllOf(vec![400, 400, 800]));
        let seats = machine.seats(3).unwrap();
        let places: Vec<_> = seats.iter().map(|seat| (seat.device, seat.device_sharers)).collect();
        assert_eq!(places, [(Device::Cuda(1), 2), (Device::Cuda(1), 2), (Device::Cuda(0), 1)]);
        assert_ne!(seats[0].environment, seats[1].environment);
        assert!(Machine::with_any_of(&two_gpus()).seats(2).unwrap()[1].environment.is_empty());
    }

    #[test]
    fn a_gpu_that_is_absent_is_refused_with_those_present() {
        let error = Machine::with_all_of(&[0, 2], &two_gpus()).err().unwrap().to_string();
        assert_eq!(error, "--device names cuda:2, but this machine has only cuda:0 (Test), cuda:1 (Test)");
    }
}
