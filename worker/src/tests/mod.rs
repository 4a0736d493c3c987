//! Drives real workers over gRPC, as a coordinator would.

mod checkpoint;
mod device_schedule;
mod experts;
mod faults;
mod layouts;
mod protocol;
mod recorder;
mod replica;
mod speculation;
mod vision;
