//! What pods ask of their nodes, counted as the scheduler counts it.

use std::collections::BTreeMap;

use sateen_model::Resources;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::api::items;
use super::nodes::quantity;

/// An amount of each resource, by its name: "cpu", "memory", or a device such as "nvidia.com/gpu".
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Requests(pub(super) BTreeMap<String, f64>);

impl Requests {
    pub(super) fn listed(list: &Value) -> Self {
        let all = list.as_object().into_iter().flatten();
        Self(all.map(|(name, amount)| (name.clone(), quantity(amount))).collect())
    }

    /// A limit stands for a request that is left out.
    fn of_container(container: &Value) -> Self {
        let [limits, requests] =
            ["limits", "requests"].map(|it| Self::listed(&container["resources"][it]).0);
        Self(limits.into_iter().chain(requests).collect())
    }

    /// A pod's containers and sidecars run together. Each other init container runs beside only the
    /// sidecars before it.
    pub(super) fn of_pod(spec: &Value) -> Self {
        let (mut running, mut peak) = (Self::default(), Self::default());
        for container in items(&spec["initContainers"]) {
            let mut beside = running.clone();
            beside.add(&Self::of_container(container));
            peak.merge(&beside, f64::max);
            if container["restartPolicy"] == "Always" {
                running = beside;
            }
        }
        items(&spec["containers"]).for_each(|it| running.add(&Self::of_container(it)));
        peak.merge(&running, f64::max);
        peak.add(&Self::listed(&spec["overhead"]));
        peak
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.merge(other, |own, other| own + other);
    }

    fn merge(&mut self, other: &Self, join: impl Fn(f64, f64) -> f64) {
        for (name, &amount) in &other.0 {
            let own = self.0.entry(name.clone()).or_default();
            *own = join(*own, amount);
        }
    }

    pub(super) fn get(&self, name: &str) -> f64 {
        self.0.get(name).copied().unwrap_or(0.0)
    }

    pub(super) fn resources(&self) -> Resources {
        Resources {
            millicpus: (self.get("cpu") * 1e3).round() as u64,
            memory: self.get("memory").round() as u64,
        }
    }
}

impl From<Resources> for Requests {
    fn from(resources: Resources) -> Self {
        Self([("cpu".into(), resources.cpus()), ("memory".into(), resources.memory as f64)].into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn sidecars_add_up_and_other_init_containers_only_set_a_floor() {
        let asks = |cpu: &str, policy: &str| json!({"restartPolicy": policy, "resources": {"requests": {"cpu": cpu}}});
        let cpus = |init: &str| {
            let spec = json!({
                "initContainers": [asks("1", "Always"), asks(init, "")],
                "containers": [asks("2", ""), {"resources": {"limits": {"cpu": "500m"}}}],
                "overhead": {"cpu": "250m"},
            });
            Requests::of_pod(&spec).get("cpu")
        };
        assert_eq!([cpus("1"), cpus("4")], [3.75, 5.25]);
    }
}
