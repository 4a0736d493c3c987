//! The value of `--device`.

use std::str::FromStr;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The GPUs if there are any, or else the CPU.
    Auto,
    /// How often the CPU was named. `worker` runs a worker for each.
    Cpu(usize),
    /// The GPUs, of which there must be one.
    Cuda,
    /// A worker on each of these GPUs. An ordinal may repeat.
    CudaOrdinals(Vec<usize>),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ordinal = |item: &str| item.trim().trim_start_matches("cuda:").parse().ok();
        match text.trim().to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            list if list.split(',').all(|item| item.trim() == "cpu") => Ok(Self::Cpu(list.split(',').count())),
            "cuda" => Ok(Self::Cuda),
            other => other
                .strip_prefix("cuda:")
                .and_then(|list| list.split(',').map(ordinal).collect())
                .map(Self::CudaOrdinals)
                .ok_or("give auto, cpu, cuda, or a list of GPUs such as cuda:0,1"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_of_gpus_parse_as_people_write_them() {
        for text in ["cuda:0,0,2", "CUDA:0, 0, 2", "cuda:0,cuda:0,cuda:2"] {
            assert_eq!(text.parse(), Ok(DeviceChoice::CudaOrdinals(vec![0, 0, 2])));
        }
        for text in ["", "tpu", "cuda:", "cuda:0,", "cuda:-1", "cuda:0,cpu", "cpu,", "cpu,cuda"] {
            assert!(text.parse::<DeviceChoice>().is_err(), "{text}");
        }
    }
}
