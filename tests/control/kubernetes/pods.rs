//! Where pods go, and what their failures are called.

use serde_json::json;

use crate::harness::kubernetes::Relay;
use crate::harness::{IDLE, Site, assert_contains, until};

#[test]
#[ignore = "needs Kubernetes"]
fn spread_uses_real_nodes_and_what_cannot_start_says_why_and_reaches_the_handler() {
    let site = Site::on_kubernetes();
    let app = site.app(&format!(
        "cluster.launch_timeout = '5s'
        cluster.images.ghost = 'absent:1'
        cluster.pods.ghost.spec.containers = [{{ imagePullPolicy = 'Never' }}]
        placements.apart = {{ plugin = 'spread', params.required = true }}
        handlers.deadline = {{ plugin = 'abort-on-timeout', params.after = '1h' }}
        groups.g = {{ {IDLE}, instances = 3, placement = 'apart' }}
        groups.ghost = {{ {IDLE} }}
        groups.huge = {{ {IDLE}, cpus = 64 }}
        groups.lonely = {{ {IDLE} }}
        [[cluster.pods.lonely.spec.affinity.podAffinity.requiredDuringSchedulingIgnoredDuringExecution]]
        topologyKey = 'kubernetes.io/hostname'
        labelSelector.matchLabels.'sateen/group' = 'absent'"
    ));
    let nodes = ["g/0", "g/1"].map(|it| {
        (app.when_in(it, "running")["node"].clone(), site.pod(it)["spec"]["nodeName"].clone())
    });
    assert!(nodes[0] != nodes[1] && nodes.iter().all(|(chosen, real)| chosen == real), "{nodes:?}");
    assert_contains(
        &app.pending_for("g/2", "no node takes it")["pending"]["nodes"]["node2"],
        "refused by `apart`",
    );
    app.pending_for("ghost/0", "its image absent:1 cannot be pulled");
    // It has a pod, which an autoscaler would see.
    app.pending_for("huge/0", "Insufficient cpu");
    assert_eq!(site.pods("sateen/group=huge")[0]["spec"]["affinity"], json!(null));
    app.when("lonely/0", |it| it["pending"].to_string().contains("didn't match pod affinity"));
    let status = app.status();
    assert_eq!([&status["nodes"][0]["rack"], &status["nodes"][1]["rack"]], ["zone1", "zone2"]);

    until("the time-out", || !app.events("launch-timeout").is_empty());
    assert_contains(&app.events("launch-timeout")[0], "ghost");
    assert_contains(&app.events("launch-timeout")[0], r#""group":"g""#);
    site.sateen("swap job deadline abort-on-timeout --param after=1s").succeeds();
    app.wait().exits(1, "handler `deadline` aborted it");
    assert_eq!(app.instance("ghost/0")["exit"], "was stopped before it ran");
    site.assert_no_process_is_left();
}

#[test]
#[ignore = "needs Kubernetes"]
fn the_scheduler_and_quotas_have_the_last_word() {
    let site = Site::on_kubernetes();
    site.kubectl("create quota few --hard=pods=3").succeeds();
    until("the quota", || {
        site.kubectl("get quota few --output=jsonpath={.status.used.pods}").succeeds() == "0"
    });
    let app = site.app(&format!(
        "cluster.pods.picky.spec.nodeSelector.'topology.kubernetes.io/zone' = 'zone1'
        groups.picky = {{ {IDLE} }}
        groups.g = {{ {IDLE},  after.picky = 'ready' }}
        [[cluster.pods.g.spec.affinity.podAntiAffinity.requiredDuringSchedulingIgnoredDuringExecution]]
        topologyKey = 'kubernetes.io/hostname'
        labelSelector.matchLabels.'sateen/group' = 'picky'"
    ));
    assert_eq!(app.when_in("picky/0", "running")["node"], "node1");
    // `pack` chooses the node of `picky`, and knows nothing of the template's rule.
    let placed = app.when_in("g/0", "running");
    assert_eq!((&placed["node"], &placed["restarts"]), (&json!("node2"), &json!(0)));

    let scale = site.spawn("scale job picky=2 --timeout 10m");
    until("the new instance", || !app.instance("picky/1").is_null());
    app.pending_for("picky/1", "exceeded quota");
    site.kubectl("delete quota few").succeeds();
    crate::harness::Outcome::of(scale).succeeds();
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_pods_end_has_its_reason_and_a_polite_exit_on_eviction_is_no_completion() {
    let site = Site::on_kubernetes();
    let app = site.app(
        r#"groups.hungry = { command = ['tail', '/dev/zero'], memory = '64MiB', max_restarts = 0, may_fail = true }
        [groups.g]
        command = ['sh', '-c', 'trap "echo goodbye; exit 0" TERM; sleep 600 & sateen ready; wait']
        ready = 'signalled'
        instances = 2"#,
    );
    assert_eq!(
        app.when_in("hungry/0", "failed")["exit"],
        "was killed for using more than its 64.0 MiB of memory"
    );
    until("both to be ready", || app.column("g", "ready") == json!([true, true]));
    site.evict("g/0");
    site.kubectl(&format!("delete pod {} --wait=false", site.pod_name("g/1"))).succeeds();
    let [evicted, deleted] =
        ["g/0", "g/1"].map(|it| app.when(it, |it| it["restarts"] == 1 && it["ready"] == true));
    assert_contains(&evicted["exit"], "was evicted: ");
    assert_eq!(deleted["exit"], "was deleted by someone else");
    assert_eq!(app.log("g"), ["goodbye"; 2]);
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_master_that_was_cut_off_from_the_api_server_catches_up() {
    let (site, relay) = (Site::on_kubernetes(), Relay::to_api_server());
    let app = site.app(&format!(
        "cluster.pods.master.spec.containers = [{{ env = [
            {{ name = 'KUBERNETES_SERVICE_HOST', value = '{}' }}, {{ name = 'KUBERNETES_SERVICE_PORT', value = '{}' }},
        ] }}]
        cluster.images.ghost = 'absent:1'
        groups = {{ g = {{ {IDLE} }}, ghost = {{ {IDLE} }} }}",
        relay.host, relay.port
    ));
    app.when_in("g/0", "running");
    app.pending_for("ghost/0", "its image absent:1 cannot be pulled");
    relay.while_cut(|| {
        site.kubectl("delete pod --selector=sateen/group=ghost --force --grace-period=0")
            .succeeds();
        site.delete_by_force("g/0");
        app.pending_for("g/0", "cannot reach the Kubernetes API server");
    });
    assert_eq!(app.when_in("g/0", "running")["restarts"], 1);
    // Nothing ran in this one, so only the watch can tell of its end.
    assert_eq!(
        app.when("ghost/0", |it| it["restarts"] == 1)["exit"],
        "was deleted by someone else"
    );
    assert_eq!(app.status()["master"]["epoch"], 1);
}
