//! The stores that the chaos test runs against, each with its own faults.

#[cfg(feature = "cluster")]
pub mod cluster;
#[cfg(feature = "postgres")]
pub mod postgres;
pub mod redis;
#[cfg(feature = "sentinel")]
pub mod sentinel;

use std::fmt::Debug;

use fastrand::Rng;

/// The servers of one store. A round has at most one `Fault`.
pub trait Deployment {
    type Fault: Copy + Debug;

    /// Multiplies the short leases, for a store whose renewals would overload a busy machine.
    const LEASE_FACTOR: u32 = 1;

    fn start() -> Self;

    /// The ports of all servers, each of which gets a proxy for each process.
    fn list_ports(&self) -> Vec<u16>;

    /// The URL for a process that reaches the server on `port` at `get_proxy_port(port)`.
    fn format_url(&self, get_proxy_port: impl Fn(u16) -> u16) -> String;

    /// `loses_data` selects among the faults that may lose acknowledged writes, or the others.
    fn choose_fault(&self, rng: &mut Rng, loses_data: bool) -> Self::Fault;

    /// Whether `fault` suspends a primary that then resumes in that role.
    fn is_suspension(fault: Self::Fault) -> bool;

    /// The port of the primary that `fault` is about to affect.
    fn get_target_port(&self, fault: Self::Fault) -> u16;

    /// Runs some time before the fault, as to take the snapshot that it restores.
    fn prepare_fault(&mut self, fault: Self::Fault);

    fn inject_fault(&mut self, fault: Self::Fault);

    /// Returns once the store accepts writes again.
    fn clear_fault(&mut self, fault: Self::Fault);
}
