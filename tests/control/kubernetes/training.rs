//! Training in pods gives the bits that it gives on one machine, whatever happens to the pods.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::Child;
use std::sync::LazyLock;

use serde_json::json;

use crate::harness::kubernetes::{Relay, VOLUME};
use crate::harness::{App, Backend, Outcome, Site, assert_contains, until};

const EPOCHS: u32 = 3;
/// Its gate names an epoch, of 391 steps. After that the trainer is paused until the gate opens again.
pub(crate) const TRAINER: &str = r#"checkpoint.dir = 'checkpoints'
    coordination.heartbeat_timeout = '10m'
    [groups.workers]
    trainer = true
    command = ['sh', '-c', '''gate=${GATES:-gates}/workers-0; mkfifo $gate 2>&-; exec 3<> $gate
        read epoch <&3
        sh -c 'echo $$; exec sateen train --synthetic 100000 --model fm --epochs 3 2>&1' | {
            read pid
            while read line; do case $line in
                *"step $((epoch * 391)):"*) kill -STOP $pid; echo trained $epoch; read epoch <&3; kill -CONT $pid;;
                *) echo $line;;
            esac; done
            true
        }''']"#;

pub(crate) static UNDISTURBED: LazyLock<String> = LazyLock::new(|| {
    let site = Site::new();
    finish(&site, &site.app(TRAINER), 1)
});

/// `meanwhile` begins as the epoch does.
pub(crate) fn train(app: &App, epoch: u32, meanwhile: impl FnOnce()) {
    app.end("workers/0", epoch as i32);
    meanwhile();
    app.logged("workers", &format!("trained {epoch}"));
}

/// Returns the digest.
pub(crate) fn finish(site: &Site, app: &App, next: u32) -> String {
    (next..=EPOCHS).for_each(|epoch| train(app, epoch, || ()));
    app.end("workers/0", 0);
    app.wait().succeeds();
    site.assert_no_process_is_left();
    site.digest("checkpoints")
}

pub(crate) fn is_ready_after(app: &App, kind: &str) -> bool {
    !app.events(kind).is_empty() && app.status()["activity"] == "ready"
}

/// Notes each pod that is created.
struct Births(Child);

impl Births {
    fn watch(site: &Site) -> Self {
        let columns = "--output=custom-columns=NAME:.metadata.name,UID:.metadata.uid --no-headers";
        Self(site.kubectl_command(&format!("get pods --watch {columns}")).spawn().unwrap())
    }

    /// A name for each pod, so one that two have had comes twice.
    fn names(mut self) -> Vec<String> {
        self.0.kill().unwrap();
        let lines = BufReader::new(self.0.stdout.take().unwrap()).lines().map_while(Result::ok);
        let pods = BTreeSet::from_iter(
            lines.map(|it| Vec::from_iter(it.split_whitespace().map(String::from))),
        );
        pods.into_iter().map(|mut pod| pod.remove(0)).collect()
    }
}

impl Drop for Births {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
#[ignore = "needs Kubernetes"]
fn the_click_example_needs_no_volume_and_gives_the_local_digest() {
    let (local, site) = (Site::new(), Site::on_kubernetes());
    [&local, &site].iter().for_each(|it| _ = it.sateen("init").succeeds());
    let expected = local.sateen("run job.toml").succeeds();
    let (births, namespace) = (Births::watch(&site), site.namespace());
    let cluster = format!(
        "--set cluster.kind=kubernetes --set cluster.image=sateen:test --set cluster.namespace={namespace} \
         --set cluster.volume=none"
    );
    let run = site.sateen(&format!("run job.toml {cluster}"));
    assert_contains(&run.err, "workers/0 | test AUC");
    assert_contains(run.succeeds(), expected.lines().find(|it| it.starts_with("auc")).unwrap());
    assert_eq!(site.digest("checkpoints"), local.digest("checkpoints"));
    site.assert_no_process_is_left();
    let names = births.names();
    let count = |part: &str| names.iter().filter(|it| it.contains(part)).count();
    assert_eq!(["sateen-clicks-0", "-servers-", "-workers-"].map(count), [1, 2, 2], "{names:?}");
}

#[test]
#[ignore = "needs Kubernetes"]
fn deleting_a_server_or_the_master_by_force_loses_nothing_and_no_pod_comes_twice() {
    let site = Site::on_kubernetes();
    site.add_volume("ReadWriteMany");
    let births = Births::watch(&site);
    let app = site.app(&format!("{VOLUME}servers = {{ instances = 2, replicas = 2 }}\n{TRAINER}"));
    app.when_in("workers/0", "running");
    assert_ne!(app.instance("servers/0")["node"], app.instance("servers/1")["node"]);
    train(&app, 1, || site.delete_by_force("servers/0"));
    until("the copies", || is_ready_after(&app, "copies-restored"));
    assert_eq!(app.instance("servers/0")["exit"], "was deleted by someone else");

    train(&app, 2, || site.delete_by_force("master/0"));
    until("the next master", || is_ready_after(&app, "master-changed"));
    train(&app, 3, || _ = site.sateen("scale job servers=3").succeeds());
    assert_eq!(app.column("servers", "restarts"), json!([1, 0, 0]));
    assert_eq!(finish(&site, &app, 4), *UNDISTURBED);
    assert_eq!(site.digest(".volume/job/checkpoints"), *UNDISTURBED);
    assert_eq!(app.log("workers").iter().filter(|it| it.starts_with("trained")).count(), 3);

    let mut names = births.names();
    names.retain(|it| it != "sateen-job-0");
    assert_eq!(names.len(), BTreeSet::from_iter(&names).len(), "{names:?}");
    let count = |part: &str| names.iter().filter(|it| it.contains(part)).count();
    assert_eq!(["-servers-0-", "-servers-1-", "-workers-"].map(count), [2, 1, 1], "{names:?}");
}

#[test]
#[ignore = "needs Kubernetes"]
fn servers_without_replicas_hand_their_shards_over_when_all_are_evicted() {
    let site = Site::on_kubernetes();
    let app = site.app(&format!("servers.instances = 2\n{TRAINER}"));
    train(&app, 1, || ());
    train(&app, 2, || ["servers/0", "servers/1"].iter().for_each(|it| site.evict(it)));
    until("both to be replaced", || {
        app.column("servers", "restarts") == json!([1, 1])
            && is_ready_after(&app, "restart-finished")
    });
    assert_contains(&app.instance("servers/1")["exit"], "was evicted");
    assert_eq!(finish(&site, &app, 3), *UNDISTURBED);
    assert!(app.events("container-stopped").iter().all(|it| it["failed"] == false));
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_lone_server_that_is_evicted_waits_out_a_quota_that_leaves_no_room_for_its_spare() {
    let site = Site::on_kubernetes();
    let app = site.app(TRAINER);
    train(&app, 1, || ());
    site.kubectl("create quota few --hard=pods=3").succeeds();
    until("the quota", || {
        site.kubectl("get quota few --output=jsonpath={.status.used.pods}").succeeds() == "3"
    });
    site.evict("servers/0");
    until("the spare", || {
        app.instance("servers/1")["pending"].to_string().contains("exceeded quota")
    });
    site.kubectl("delete quota few").succeeds();
    app.when("servers/0", |it| it["restarts"] == 1 && it["ready"] == true);
    assert_eq!(finish(&site, &app, 2), *UNDISTURBED);
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_server_that_is_evicted_during_a_scaling_still_hands_its_shards_over() {
    let site = Site::on_kubernetes();
    let app = site.app(&format!("cluster.launch_timeout = '10m'\n{TRAINER}"));
    train(&app, 1, || ());
    site.kubectl("create quota few --hard=pods=4").succeeds();
    until("the quota", || {
        site.kubectl("get quota few --output=jsonpath={.status.used.pods}").succeeds() == "3"
    });
    let scale = site.spawn("scale job servers=3");
    until("one of the two to be refused", || {
        app.column("servers", "pending").to_string().contains("exceeded quota")
    });
    site.evict("servers/0");
    Outcome::of(scale).exits(1, "servers/0 is being evicted");
    site.kubectl("delete quota few").succeeds();
    app.when("servers/0", |it| it["restarts"] == 1 && it["ready"] == true);
    assert_eq!(finish(&site, &app, 2), *UNDISTURBED);
}

#[test]
#[ignore = "needs Kubernetes"]
fn checkpoints_reach_servers_that_have_no_volume_and_come_from_either_side() {
    let site = Site::on_kubernetes();
    site.add_volume("ReadWriteOnce");
    let file = format!("{VOLUME}servers.instances = 2\n{TRAINER}");
    let app = site.app(&file);
    train(&app, 1, || ());
    site.sateen("checkpoint save job mine").succeeds();
    assert_contains(
        site.sateen("checkpoint save job /volume/theirs").succeeds(),
        "/volume/theirs/",
    );
    assert_eq!(site.digest("mine"), site.digest(".volume/theirs"));
    std::fs::remove_dir_all(site.path(".volume/job/copies")).unwrap();
    site.write(".volume/job/copies", "The volume takes no further copy.");
    site.sateen("checkpoint save job past").succeeds();
    assert_eq!(site.digest("mine"), site.digest("past"));
    site.delete_by_force("servers/1");
    until("the job to go back", || is_ready_after(&app, "job-rewound"));
    assert_eq!(finish(&site, &app, 2), *UNDISTURBED);

    site.sateen("run job.toml --resume /volume/none")
        .exits(2, "/volume/none: there is no complete checkpoint");
    for checkpoint in ["mine", "/volume/theirs"] {
        let app = site.app_with(&format!("--resume {checkpoint}"), &file);
        assert!(app.status()["step"].as_u64() > Some(0));
        assert_eq!(finish(&site, &app, 2), *UNDISTURBED);
    }
}

#[test]
#[ignore = "needs Kubernetes"]
fn the_store_can_be_an_ensemble_that_only_pods_reach() {
    let (site, ensemble) = (Site::on_kubernetes(), Backend::ensemble());
    site.add_volume("ReadWriteOnce");
    let Relay { host, port, .. } = Relay::to(ensemble.split(',').next().unwrap().into());
    let app = site.app(&format!("{VOLUME}coordination.zookeeper = '{host}:{port}'\n{TRAINER}"));
    train(&app, 1, || ());
    train(&app, 2, || _ = site.kubectl("delete pod sateen-job-0").succeeds());
    until("the next master", || is_ready_after(&app, "master-changed"));
    assert_contains(&app.status()["store"], &host);
    assert_eq!(finish(&site, &app, 3), *UNDISTURBED);
}
