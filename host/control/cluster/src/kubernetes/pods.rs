//! What a pod's status means, in Sateen's words.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use sateen_spec::MASTER;
use serde_json::Value;

use super::Deployment;
use super::api::{items, text};
use super::manifests::{GROUP_LABEL, RUN_LABEL};
use super::requests::Requests;
use super::template::MAIN;
use crate::Exit;

/// The first two can pass, as when a registry is busy.
const IMAGE_TROUBLES: [&str; 4] =
    ["ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"];
/// The most characters that are quoted from a Kubernetes message.
const MAX_CHARS: usize = 400;
pub(super) const DELETED: &str = "was deleted by someone else";

pub(super) struct Pod {
    /// The id of the pod's run. Empty for a master, and for a pod that is not Sateen's.
    run: String,
    pub(super) node: String,
    requests: Requests,
    pub(super) stage: Stage,
    /// How the pod is being removed, if it is.
    pub(super) removal: Option<String>,
    /// The pod's grace period, once it has been deleted.
    pub(super) grace: Option<Duration>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Stage {
    /// The scheduler refuses the pod, for this reason.
    Unschedulable(String),
    Starting(String),
    /// The pod's image could not be pulled, and the kubelet will try again.
    Unpulled(String),
    /// The pod will not start unless someone fixes this problem.
    Stuck(String),
    Running(IpAddr),
    Ended(Exit),
}

impl From<Value> for Pod {
    fn from(pod: Value) -> Self {
        let labels = &pod["metadata"]["labels"];
        let removal = removal(&pod);
        Self {
            run: if labels[GROUP_LABEL] == MASTER { "" } else { text(&labels[RUN_LABEL]) }.into(),
            node: text(&pod["spec"]["nodeName"]).into(),
            requests: Requests::of_pod(&pod["spec"]),
            grace: pod["metadata"]["deletionGracePeriodSeconds"].as_u64().map(Duration::from_secs),
            stage: stage(&pod, removal.as_deref()),
            removal,
        }
    }
}

impl Pod {
    pub(super) fn is_container_of(&self, deployment: &Deployment) -> bool {
        self.run == deployment.run
    }
}

/// Adds the resource requests of the live `pods` to `taken`, by node.
pub(super) fn add_requests<'a>(
    taken: &mut BTreeMap<String, Requests>,
    pods: impl Iterator<Item = &'a Pod>,
) {
    for pod in pods.filter(|it| !it.node.is_empty() && !matches!(it.stage, Stage::Ended(_))) {
        taken.entry(pod.node.clone()).or_default().add(&pod.requests);
    }
}

/// The last line of an object's message, or else its reason.
fn words(about: &Value) -> String {
    let line = text(&about["message"]).lines().rfind(|it| !it.trim().is_empty());
    line.unwrap_or(text(&about["reason"])).chars().take(MAX_CHARS).collect()
}

fn condition<'a>(pod: &'a Value, kind: &str, status: &str) -> Option<&'a Value> {
    items(&pod["status"]["conditions"]).find(|it| it["type"] == kind && it["status"] == status)
}

fn removal(pod: &Value) -> Option<String> {
    let by_kubelet = Some(&pod["status"]).filter(|it| it["reason"] == "Evicted");
    match by_kubelet.or(condition(pod, "DisruptionTarget", "True")) {
        Some(eviction) => Some(format!("was evicted: {}", words(eviction))),
        None => pod["metadata"]["deletionTimestamp"].is_string().then(|| DELETED.into()),
    }
}

fn stage(pod: &Value, removal: Option<&str>) -> Stage {
    let status = &pod["status"];
    let main =
        items(&status["containerStatuses"]).find(|it| it["name"] == MAIN).unwrap_or(&Value::Null);
    let (ended, is_over) =
        (&main["state"]["terminated"], ["Failed", "Succeeded"].contains(&text(&status["phase"])));
    if ended["reason"] == "OOMKilled" && removal.is_none() {
        let main = items(&pod["spec"]["containers"]).find(|it| it["name"] == MAIN);
        return Stage::Ended(
            match main
                .map_or(0, |it| Requests::listed(&it["resources"]["limits"]).resources().memory)
            {
                0 => Exit::Removed("was killed, since its node ran out of memory".into()),
                limit => Exit::OutOfMemory { limit },
            },
        );
    }
    if ended.is_object() || is_over {
        return Stage::Ended(match removal {
            Some(how) => Exit::Removed(how.into()),
            None if ended["reason"] == "StartError" => Exit::NotStarted(not_started(ended)),
            None if ended.is_object() => {
                Exit::Removed(format!("lost its pod's first process: {}", words(ended)))
            }
            // The kubelet has refused what the scheduler had allowed.
            None if text(&status["reason"]).starts_with("OutOf") => {
                Exit::Unscheduled(words(status))
            }
            None => Exit::Removed(format!("lost its pod: {}", why_failed(status))),
        });
    }
    if let (true, Ok(address)) =
        (main["state"]["running"].is_object(), text(&status["podIP"]).parse())
    {
        return Stage::Running(address);
    }
    match condition(pod, "PodScheduled", "False") {
        // With a nominated node, other pods are being preempted to make room for this one.
        Some(refusal)
            if refusal["reason"] == "Unschedulable" && status["nominatedNodeName"].is_null() =>
        {
            // The rest of the message, after its first sentence, is about preemption.
            Stage::Unschedulable(words(refusal).split(". ").next().unwrap_or_default().into())
        }
        _ => waiting(status),
    }
}

fn not_started(ended: &Value) -> String {
    match words(ended) {
        why if why.contains("executable file not found") => {
            "its image has no `sateen` on its PATH".into()
        }
        why => why,
    }
}

fn why_failed(status: &Value) -> String {
    let has_failed =
        |it: &&Value| it["state"]["terminated"]["exitCode"].as_i64().is_some_and(|code| code != 0);
    let init = items(&status["initContainerStatuses"]).find(has_failed);
    init.map_or(words(status), |it| format!("its init container `{}` failed", text(&it["name"])))
}

fn waiting(status: &Value) -> Stage {
    for container in
        items(&status["initContainerStatuses"]).chain(items(&status["containerStatuses"]))
    {
        let waiting = &container["state"]["waiting"];
        return Stage::Stuck(match text(&waiting["reason"]) {
            "" | "ContainerCreating" | "PodInitializing" => continue,
            reason if IMAGE_TROUBLES.contains(&reason) => {
                let why = format!(
                    "its image {} cannot be pulled: {}",
                    text(&container["image"]),
                    words(waiting)
                );
                if IMAGE_TROUBLES[..2].contains(&reason) {
                    return Stage::Unpulled(why);
                }
                why
            }
            "CrashLoopBackOff" => {
                format!("it keeps failing: {}", not_started(&container["lastState"]["terminated"]))
            }
            _ => format!("it cannot start: {}", not_started(waiting)),
        });
    }
    Stage::Starting("its pod is starting".into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The testbed's kubelets never come under pressure, and its cgroups kill single processes.
    #[test]
    fn what_a_kubelet_does_to_a_pod_has_its_own_reason() {
        let stage = |status: Value| {
            let containers = json!([{"name": MAIN, "resources": {"limits": {"memory": "1Ki"}}}]);
            Pod::from(json!({"spec": {"containers": containers}, "status": status})).stage
        };
        let ended =
            |reason: &str| json!([{"name": MAIN, "state": {"terminated": {"reason": reason}}}]);
        let failed =
            |reason: &str| json!({"phase": "Failed", "reason": reason, "message": "low on disk"});
        assert_eq!(
            stage(failed("Evicted")),
            Stage::Ended(Exit::Removed("was evicted: low on disk".into()))
        );
        assert_eq!(
            stage(failed("OutOfcpu")),
            Stage::Ended(Exit::Unscheduled("low on disk".into()))
        );
        assert_eq!(
            stage(json!({"containerStatuses": ended("OOMKilled")})),
            Stage::Ended(Exit::OutOfMemory { limit: 1024 })
        );
        // Not the container's own success, which only the agent can tell of.
        assert!(matches!(
            stage(json!({"containerStatuses": ended("Completed")})),
            Stage::Ended(Exit::Removed(_))
        ));
        assert!(matches!(stage(json!(7)), Stage::Starting(_)));
    }
}
