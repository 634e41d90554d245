//! What a placement policy implements, and what it sees.

use std::time::Duration;

use crate::Params;
use crate::export::placement::bindings::sateen::placement::host;
pub use crate::export::placement::bindings::sateen::placement::types::{Capacity, Verdict};

/// Chooses among the nodes that have room for a container.
///
/// ```
/// use sateen_sdk::{Params, Placement, Request, Verdict};
///
/// struct MostFreeCpus;
///
/// impl Placement for MostFreeCpus {
///     fn new(_: &mut Params) -> Self {
///         Self
///     }
///
///     fn place(&self, request: &Request) -> Vec<Verdict> {
///         request.node_cpus().iter().map(|cpus| Verdict::Score(cpus.free.min(1e6))).collect()
///     }
/// }
///
/// sateen_sdk::export_placement!(MostFreeCpus);
/// ```
pub trait Placement: Sized + 'static {
    /// Reads the policy's parameters, as [`Optimizer::new`](crate::Optimizer::new) does.
    fn new(params: &mut Params) -> Self;

    /// A verdict for each node. If all are refused, the container stays pending.
    fn place(&self, request: &Request) -> Vec<Verdict>;
}

/// One container, and the nodes that have room for it. Each list has an item for each node.
pub struct Request<'a>(pub(crate) &'a host::Request);

impl Request<'_> {
    /// The container's group and instance.
    pub fn container(&self) -> (String, u32) {
        let container = self.0.container();
        (container.group, container.instance)
    }

    /// What it asks for; 0 if its group names none.
    pub fn cpus(&self) -> f64 {
        self.0.cpus()
    }

    /// The bytes that it asks for; 0 if its group names none.
    pub fn memory(&self) -> u64 {
        self.0.memory()
    }

    /// Since it could first have been placed.
    pub fn waited(&self) -> Duration {
        Duration::from_millis(self.0.waited())
    }

    /// Whether it has waited for `patience`. If not, the host will ask again when it has.
    pub fn has_waited(&self, patience: Duration) -> bool {
        let left = patience.saturating_sub(self.waited());
        if !left.is_zero() {
            self.0.ask_again(left.as_millis().try_into().unwrap_or(u64::MAX));
        }
        left.is_zero()
    }

    /// The length of each list.
    pub fn node_count(&self) -> usize {
        self.0.node_count() as usize
    }

    /// Each node's name.
    pub fn node_names(&self) -> Vec<String> {
        self.0.node_names()
    }

    /// Each node's rack.
    pub fn node_racks(&self) -> Vec<String> {
        self.0.node_racks()
    }

    /// Each node's value for one label.
    pub fn node_labels(&self, key: &str) -> Vec<Option<String>> {
        self.0.node_labels(key)
    }

    /// Whether each node has one of these names. It is far cheaper than [`Self::node_names`].
    pub fn is_named(&self, names: &[String]) -> Vec<bool> {
        self.0.is_named(names)
    }

    /// Whether each node is in one of these racks. It is far cheaper than [`Self::node_racks`].
    pub fn is_in_racks(&self, racks: &[String]) -> Vec<bool> {
        self.0.is_in_racks(racks)
    }

    /// Whether each node has this label. It is far cheaper than [`Self::node_labels`].
    pub fn has_label(&self, key: &str, value: &str) -> Vec<bool> {
        self.0.has_label(key, value)
    }

    /// Each node's CPUs.
    pub fn node_cpus(&self) -> Vec<Capacity> {
        self.0.node_cpus()
    }

    /// Each node's bytes of memory.
    pub fn node_memory(&self) -> Vec<Capacity> {
        self.0.node_memory()
    }

    /// How many containers this policy has on each node, from all groups that share it.
    pub fn node_peers(&self) -> Vec<u32> {
        self.0.node_peers()
    }

    /// The same for each node's whole rack.
    pub fn rack_peers(&self) -> Vec<u32> {
        self.0.rack_peers()
    }

    /// The group and instance of all that runs on one node.
    pub fn occupants(&self, node: usize) -> Vec<(String, u32)> {
        self.0.occupants(node as u32).into_iter().map(|it| (it.group, it.instance)).collect()
    }
}
