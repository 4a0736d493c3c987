use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use flotilla_kernels::cpu::CpuOptions;

use crate::Error;
use crate::guides::ReadCompiler;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Device {
    Cpu,
    /// The GPU's ordinal.
    Cuda(usize),
}

#[derive(Clone, Debug)]
pub struct Options {
    pub device: Device,
    /// Workers on this device, this one included. They divide its memory, or its cores.
    pub device_sharers: usize,
    /// For the CPU. The default is this worker's share of the cores.
    pub threads: Option<usize>,
    /// The most bytes of weights and KV that it may hold.
    pub memory: Option<u64>,
    /// Where a CPU worker listens for the other ranks, which must be able to dial it.
    pub peer_address: IpAddr,
    /// A worker has no tokenizer, so whoever starts it says how a checkpoint's grammars are compiled.
    pub read_compiler: ReadCompiler,
}

impl Options {
    pub fn new(device: Device) -> Self {
        Self {
            device,
            device_sharers: 1,
            threads: None,
            memory: None,
            peer_address: Ipv4Addr::LOCALHOST.into(),
            read_compiler: |_| Err("it was started without a compiler for grammars".into()),
        }
    }

    pub(crate) fn cpu_threads(&self) -> usize {
        self.threads.unwrap_or(CpuOptions::default().threads / self.device_sharers.max(1)).max(1)
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let device = match text {
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            _ => text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda),
        };
        device.ok_or_else(|| Error::Setup(format!("{text:?} is not a device; use cpu, or cuda:N for GPU number N")))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => formatter.write_str("cpu"),
            Self::Cuda(ordinal) => write!(formatter, "cuda:{ordinal}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_reads_back_from_its_name() {
        for device in [Device::Cpu, Device::Cuda(3)] {
            assert_eq!(device.to_string().parse::<Device>().unwrap(), device);
        }
        assert!("cuda:-1".parse::<Device>().unwrap_err().to_string().contains("\"cuda:-1\" is not a device"));
    }
}
