//! Kubernetes' nodes, as placement sees them.

use std::collections::BTreeMap;

use sateen_model::{ANY_NODE, Node, Resources};
use serde_json::Value;

use super::api::{items, text};
use super::requests::Requests;

pub(super) const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
/// The prefix under which a taint appears among a node's labels. No real label has this domain.
const TAINT_PREFIX: &str = "taint.sateen/";

/// The placeholder node of a master that may not list nodes. The scheduler then places pods alone.
pub(super) fn any() -> Node {
    Node { name: ANY_NODE.into(), rack: ANY_NODE.into(), ..Node::default() }
}

/// Parses a Kubernetes quantity, such as `250m` or `2Gi`. Anything else is 0.
pub(super) fn quantity(value: &Value) -> f64 {
    let Some(text) = value.as_str() else { return value.as_f64().unwrap_or(0.0) };
    let number = text.trim_end_matches(|it: char| it.is_ascii_alphabetic());
    let unit = &text[number.len()..];
    let power = |units: &[&str]| units.iter().position(|it| *it == unit).map(|place| place as i32);
    let decimal =
        power(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]).map(|it| 1e3f64.powi(it - 3));
    let binary = power(&["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).map(|it| 1024f64.powi(it));
    let quantity = number.parse().unwrap_or(0.0) * decimal.or(binary).unwrap_or(0.0);
    if quantity.is_finite() { quantity } else { 0.0 }
}

pub(super) struct KubeNode {
    pub(super) name: String,
    labels: BTreeMap<String, String>,
    taints: Vec<Value>,
    allocatable: Requests,
}

impl From<Value> for KubeNode {
    fn from(node: Value) -> Self {
        Self {
            name: text(&node["metadata"]["name"]).into(),
            labels: serde_json::from_value(node["metadata"]["labels"].clone()).unwrap_or_default(),
            taints: items(&node["spec"]["taints"]).cloned().collect(),
            allocatable: Requests::listed(&node["status"]["allocatable"]),
        }
    }
}

impl KubeNode {
    /// This node, less what is `taken`. Its zone is its rack.
    pub(super) fn node(&self, taken: Resources) -> Node {
        let all = self.allocatable.resources();
        let taint = |it: &Value| {
            (
                format!("{TAINT_PREFIX}{}", text(&it["key"])),
                format!("{}:{}", text(&it["value"]), text(&it["effect"])),
            )
        };
        Node {
            name: self.name.clone(),
            rack: self.labels.get(ZONE_LABEL).map_or("default", String::as_str).into(),
            labels: self.labels.clone().into_iter().chain(self.taints.iter().map(taint)).collect(),
            millicpus: Some(all.millicpus.saturating_sub(taken.millicpus)),
            memory: Some(all.memory.saturating_sub(taken.memory)),
        }
    }

    /// Why the scheduler would surely refuse a pod with this `spec`. It may still refuse others.
    ///
    /// A node that is cordoned or not ready has a taint for that. `taken` is what all pods have of
    /// the node. The planner itself sees to the part of the pod's request that is `booked`.
    pub(super) fn bars(&self, spec: &Value, taken: &Requests, booked: &Requests) -> Option<String> {
        let is_tolerated =
            |taint: &Value| items(&spec["tolerations"]).any(|it| tolerates(it, taint));
        if let Some(taint) =
            self.taints.iter().find(|it| it["effect"] != "PreferNoSchedule" && !is_tolerated(it))
        {
            return Some(format!(
                "it has the taint {}, which the pod does not tolerate",
                text(&taint["key"])
            ));
        }
        let mut wanted = spec["nodeSelector"].as_object().into_iter().flatten();
        if let Some((key, value)) =
            wanted.find(|(key, it)| self.labels.get(*key).map(String::as_str) != it.as_str())
        {
            return Some(format!("it lacks the label {key}={}", text(value)));
        }
        let terms = items(&spec["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]);
        if terms.clone().next().is_some() && !terms.clone().any(|term| self.matches(term)) {
            return Some("it does not match the pod's node affinity".into());
        }
        let free = |name: &str| self.allocatable.get(name) - taken.get(name);
        let mut asked = Requests::of_pod(spec).0.into_iter();
        let (name, _) =
            asked.find(|(name, asked)| *asked > booked.get(name).max(free(name)) + 1e-9)?;
        Some(format!("it has too little of {name} free"))
    }

    fn matches(&self, term: &Value) -> bool {
        let holds = |rule: &Value, own: Option<&String>| {
            let mut values = items(&rule["values"]).map(text);
            let numbers = own
                .and_then(|it| it.parse::<i64>().ok())
                .zip(text(&rule["values"][0]).parse().ok());
            match text(&rule["operator"]) {
                "In" => own.is_some_and(|own| values.any(|it| it == own)),
                "NotIn" => own.is_none_or(|own| values.all(|it| it != own)),
                "Exists" => own.is_some(),
                "DoesNotExist" => own.is_none(),
                "Gt" => numbers.is_some_and(|(own, bound)| own > bound),
                _ => numbers.is_some_and(|(own, bound)| own < bound),
            }
        };
        items(&term["matchExpressions"]).all(|it| holds(it, self.labels.get(text(&it["key"]))))
            && items(&term["matchFields"]).all(|it| holds(it, Some(&self.name)))
    }
}

fn tolerates(toleration: &Value, taint: &Value) -> bool {
    let agrees = |field: &str| ["", text(&taint[field])].contains(&text(&toleration[field]));
    let is_equality = ["", "Equal"].contains(&text(&toleration["operator"]));
    agrees("key")
        && agrees("effect")
        && (!is_equality || text(&toleration["value"]) == text(&taint["value"]))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn quantities_have_decimal_and_binary_units() {
        let all = [
            ("250m", 0.25),
            ("2", 2.0),
            ("1.5Gi", 1.5 * 1024f64.powi(3)),
            ("3k", 3e3),
            ("1e3", 1e3),
            ("é", 0.0),
            ("1x", 0.0),
        ];
        all.iter().for_each(|(text, value)| assert_eq!(quantity(&json!(text)), *value, "{text}"));
    }

    #[test]
    fn any_text_is_a_finite_quantity_and_each_unit_has_its_size() {
        sateen_cases::check(3000, |case| {
            let (number, power) = (f64::from(case.u16(1..)) / 8.0, case.usize(..6));
            let (unit, size) = match case.u8(..3) {
                0 => (["k", "M", "G", "T", "P", "E"][power], 1e3f64.powi(power as i32 + 1)),
                1 => (["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"][power], 1024f64.powi(power as i32 + 1)),
                _ => case.pick(&[("n", 1e-9), ("u", 1e-6), ("m", 1e-3), ("", 1.0), ("e2", 1e2)]),
            };
            let text = format!("{number}{unit}");
            assert!((quantity(&json!(text)) / (number * size) - 1.0).abs() < 1e-12, "{text}");
            assert!(quantity(&json!(case.damage_text(&text))).is_finite());
        });
    }

    #[test]
    fn a_node_shows_its_zone_taints_and_room_and_bars_what_cannot_run_there() {
        let machine = KubeNode::from(json!({
            "metadata": {"name": "a", "labels": {ZONE_LABEL: "east", "disk": "ssd"}},
            "spec": {"taints": [{"key": "gpu", "value": "yes", "effect": "NoSchedule"}, {"key": "old", "effect": "PreferNoSchedule"}]},
            "status": {"allocatable": {"cpu": "4", "memory": "1Ki", "example.com/gpu": "2"}},
        }));
        let node = machine.node(Resources { millicpus: 1500, memory: 2048 });
        assert_eq!((&*node.rack, node.millicpus, node.memory), ("east", Some(2500), Some(0)));
        assert_eq!(node.labels["taint.sateen/gpu"], "yes:NoSchedule");

        let taken = Requests::listed(&json!({"example.com/gpu": 1}));
        let bars = |toleration: Value, disk: &str, gpus: u32| {
            let containers = json!([{"resources": {"limits": {"example.com/gpu": gpus}}}]);
            machine.bars(&json!({"tolerations": [toleration], "nodeSelector": {"disk": disk}, "containers": containers}), &taken, &Requests::default())
        };
        let (exact, all) = (json!({"key": "gpu", "value": "yes"}), json!({"operator": "Exists"}));
        assert_eq!([bars(exact, "ssd", 1), bars(all.clone(), "ssd", 0)], [None, None]);
        for wrong in [
            json!({"key": "gpu", "value": "no"}),
            json!({"operator": "Exists", "effect": "NoExecute"}),
        ] {
            assert!(bars(wrong, "ssd", 1).unwrap().contains("the taint gpu"));
        }
        assert_eq!(bars(all.clone(), "hdd", 1).unwrap(), "it lacks the label disk=hdd");
        assert_eq!(bars(all, "ssd", 2).unwrap(), "it has too little of example.com/gpu free");

        let matches = |operator: &str, values: Value| {
            machine.matches(&json!({"matchExpressions": [{"key": "disk", "operator": operator, "values": values}]}))
        };
        assert!(matches("In", json!(["hdd", "ssd"])) && matches("Exists", Value::Null));
        assert!(!matches("NotIn", json!(["ssd"])) && !matches("Gt", json!(["1"])));
    }
}
