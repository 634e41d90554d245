//! What pods get of a cluster by default, and where the scheduler would put them.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::harness::{IDLE, Outcome, SATEEN, Site, assert_contains, until};

/// The only test that makes a default storage class, which is the whole cluster's.
#[test]
#[ignore = "needs Kubernetes"]
fn a_job_gets_a_claim_of_the_default_class_and_runs_restricted_without_root() {
    let site = Site::on_kubernetes();
    let name = site.namespace();
    site.kubectl(&format!("label namespace {name} pod-security.kubernetes.io/enforce=restricted"))
        .succeeds();
    site.write(
        "job.toml",
        format!(
            "name = 'job'
            cluster = {{ kind = 'kubernetes', image = 'sateen:test', namespace = '{name}', volume_size = '1GiB' }}
            groups.workers = {{ trainer = true, command = ['sateen', 'train', '--synthetic', '10000', '--epochs', '999999'] }}
            groups.g.command = ['sh', '-c', 'head -c 100000000 /dev/zero >/dev/shm/batch && echo user $(id -u); sleep 600']"
        ),
    );
    site.sateen("run job.toml").exits(2, "the cluster has no default storage class");

    fs::create_dir(site.path(".volume")).unwrap();
    let anywhere = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}]});
    for object in [
        json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "provisioner": "kubernetes.io/no-provisioner",
            "metadata": {"name": name, "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}}),
        json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": {
            "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "storageClassName": name,
            "local": {"path": site.path(".volume")}, "nodeAffinity": {"required": anywhere}}}),
    ] {
        site.kubectl_with("create -f -", &object).succeeds();
    }
    until("the class", || site.sateen("run job.toml --detach").code == Some(0));
    let status = || site.json("status job");
    until("training", || status()["step"].as_u64() > Some(0));
    until("the user", || site.sateen("logs job g").succeeds().contains("user 65532"));
    let cached = format!("exec {} -- ls /sateen/compiled", site.pod_name("servers/0"));
    assert_contains(site.kubectl(&cached).succeeds(), "sha256-");
    let drain = "drain node1 node2 --dry-run=client --pod-selector=sateen/job=job";
    site.kubectl(drain).exits(1, "--delete-emptydir-data");
    site.kubectl(&format!("{drain} --force --delete-emptydir-data")).succeeds();

    site.delete_by_force("master/0");
    until("the next master", || status()["master"]["epoch"] == 2);
    assert_contains(site.sateen("stop job").succeeds(), "checkpoint: ");
    until("the claim to go", || site.kubectl("get pvc --output=name").succeeds().is_empty());
}

#[test]
#[ignore = "needs Kubernetes"]
fn placement_counts_free_devices_sidecars_and_affinity_as_the_scheduler_does() {
    let site = Site::on_kubernetes();
    let device = format!("example.com/{}", site.namespace());
    for node in ["node1", "node2"] {
        let patch = json!({"status": {"capacity": {&device: "1"}, "allocatable": {&device: "1"}}});
        site.kubectl(&format!("patch node {node} --subresource=status --patch={patch}")).succeeds();
    }
    let app = site.app(&format!(
        "groups.a = {{ {IDLE} }}
        groups.b = {{ {IDLE}, after.a = 'ready' }}
        groups.c = {{ {IDLE}, after.b = 'ready' }}
        cluster.pods.a.spec.containers = [{{ resources.limits.'{device}' = 1 }}]
        [[cluster.pods.b.spec.initContainers]]
        name = 'sidecar'
        image = 'busybox:local'
        restartPolicy = 'Always'
        command = ['sh', '-c', 'trap exit TERM; sleep 600 & wait']
        resources.limits.'{device}' = 1
        [[cluster.pods.c.spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms]]
        matchExpressions = [{{ key = 'topology.kubernetes.io/zone', operator = 'NotIn', values = ['zone1'] }}]"
    ));
    let nodes = ["a/0", "b/0", "c/0"].map(|it| app.when_in(it, "running")["node"].clone());
    assert_eq!(nodes, ["node1", "node2", "node2"]);
    // Each was pinned to its node at the first attempt.
    for container in ["b/0", "c/0"] {
        assert_contains(&site.pod(container)["spec"]["affinity"], r#""values":["node2"]"#);
    }
    assert_eq!(
        site.kubectl("get events --field-selector=reason=FailedScheduling --output=name")
            .succeeds(),
        ""
    );
}

#[test]
#[ignore = "needs Kubernetes"]
fn run_outlasts_a_failed_pull_of_the_masters_image() {
    let site = Site::on_kubernetes();
    let image = format!("{}:1", site.namespace());
    site.prepare_app(&format!(
        "cluster.launch_timeout = '2m'\ncluster.images.master = '{image}'\ngroups.g.command = ['true']"
    ));
    let run = site.spawn("run job.toml");
    until("the pull to fail", || json!(site.pods("")).to_string().contains("ImagePull"));
    let stripped = site.path("sateen");
    assert!(Command::new("strip").arg("-o").arg(&stripped).arg(SATEEN).status().unwrap().success());
    assert!(Command::new("load-image").arg(&image).arg(&stripped).status().unwrap().success());
    Outcome::of(run).succeeds();
}
