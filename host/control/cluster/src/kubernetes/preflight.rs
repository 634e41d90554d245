//! Everything that can be learned from a cluster before a job changes it.

use futures::future::try_join_all;
use sateen_spec::{Job, MASTER};
use serde_json::Value;

use super::Deployment;
use super::api::{Api, Error, Kind, Result, items};
use super::manifests::{Manifests, NODE_VERBS, POD_VERBS};
use super::pods::{self, Pod};

/// The user needs these permissions, and also the master's, since one can grant only what one has.
const RIGHTS: [(&str, Kind); 11] = [
    ("create", Kind::STATEFUL_SET),
    ("get", Kind::STATEFUL_SET),
    ("patch", Kind::STATEFUL_SET),
    ("delete", Kind::STATEFUL_SET),
    ("create", Kind::ACCOUNT),
    ("create", Kind::ROLE),
    ("create", Kind::ROLE_BINDING),
    ("create", Kind::SECRET),
    ("patch", Kind::SECRET),
    // Which of the two a WebSocket needs depends on the cluster's version.
    ("get portforward", Kind::POD),
    ("create portforward", Kind::POD),
];
/// Without these permissions the job still runs, and the scheduler places its pods alone.
const RIGHTS_FOR_NODES: [(&str, Kind); 3] = [
    ("create", Kind::CLUSTER_ROLE),
    ("delete", Kind::CLUSTER_ROLE),
    ("create", Kind::CLUSTER_ROLE_BINDING),
];

/// Checks that the cluster will accept the job, and records what it allows in `deployment`.
pub(super) async fn survey(api: &Api, job: &Job, deployment: &mut Deployment) -> Result {
    let namespace = &api.namespace;
    let absent = || {
        Error::refusal(format!(
            "the cluster has no namespace `{namespace}`; create it with `kubectl create namespace {namespace}`, \
             or set `cluster.namespace`"
        ))
    };
    match api.get(Kind::NAMESPACE, namespace).await {
        Ok(None) => return Err(absent()),
        Err(error) if !error.is(Error::FORBIDDEN) => return Err(error),
        _ => {}
    }
    let claim = job.kubernetes.as_ref().and_then(|it| it.volume.as_ref());
    let rights = RIGHTS.into_iter().chain(POD_VERBS.map(|verb| (verb, Kind::POD)));
    let missing = lacking(api, rights.chain(claim.map(|_| ("get", Kind::CLAIM)))).await?;
    if !missing.is_empty() {
        return Err(Error::refusal(format!(
            "in the namespace `{namespace}` you may not {}; ask the cluster's administrator for these rights, \
             which the role `admin` has, or set `cluster.namespace`",
            missing.join(", ")
        )));
    }
    check_name(api, deployment).await?;
    if let Some(name) = claim {
        let claim = api.get(Kind::CLAIM, name).await?.ok_or_else(|| {
            Error::refusal(format!(
                "the namespace `{namespace}` has no PersistentVolumeClaim `{name}`; create it, or change `cluster.volume`"
            ))
        })?;
        deployment.shares_volume =
            items(&claim["spec"]["accessModes"]).any(|it| it == "ReadWriteMany");
    }
    let rights = RIGHTS_FOR_NODES.into_iter().chain(NODE_VERBS.map(|verb| (verb, Kind::NODE)));
    deployment.sees_nodes = lacking(api, rights).await?.is_empty();
    if deployment.sees_nodes && api.may("list", Kind::POD_ANYWHERE).await? {
        let all = api.list(Kind::POD_ANYWHERE, "").await?.into_iter();
        let others = Vec::from_iter(
            all.filter(|it| it["metadata"]["namespace"] != **namespace).map(Pod::from),
        );
        pods::add_requests(&mut deployment.taken_elsewhere, others.iter());
    }

    let manifests = Manifests { job, deployment };
    let samples = manifests.samples().chain([(MASTER.to_owned(), manifests.master_sample())]);
    for (group, pod) in samples {
        try_out(api, &group, &pod).await?;
    }
    Ok(())
}

/// The `rights` that the user lacks, each written like "create pods".
async fn lacking(api: &Api, rights: impl Iterator<Item = (&str, Kind)>) -> Result<Vec<String>> {
    let ask = async |(verb, kind): (&str, Kind)| {
        let right = match verb.split_once(' ') {
            Some((verb, part)) => format!("{verb} {}/{part}", kind.resource().plural),
            None => format!("{verb} {}", kind.resource().plural),
        };
        Ok((!api.may(verb, kind).await?).then_some(right))
    };
    Ok(try_join_all(rights.map(ask)).await?.into_iter().flatten().collect())
}

async fn try_out(api: &Api, group: &str, pod: &Value) -> Result {
    match api.try_out(Kind::POD, pod).await {
        // The quota may have room by the time that the group starts.
        Err(error) if group != MASTER && error.message.contains("exceeded quota") => Ok(()),
        Err(error) if error.is_refusal() => Err(Error::refusal(format!(
            "the cluster refuses the pods of `{group}`: {error}; `cluster.pod` and `cluster.pods.{group}` can change them"
        ))),
        outcome => outcome,
    }
}

pub(super) async fn check_name(api: &Api, deployment: &Deployment) -> Result {
    let namespace = &api.namespace;
    let name = deployment.name();
    if api.get(Kind::STATEFUL_SET, &name).await?.is_some() {
        return Err(Error::refusal(format!(
            "the namespace `{namespace}` has a job of this name from elsewhere; choose another, or end it with \
             `kubectl delete statefulset {name} --namespace {namespace}`"
        )));
    }
    Ok(())
}
