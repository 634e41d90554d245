//! Containers that use the client and go silent.

use serde_json::json;

use crate::harness::process::{self, Paused};
use crate::harness::{Backend, IDLE, SGD, Site, assert_contains, example, on_both_backends};

const TIMEOUT: &str = "coordination.heartbeat_timeout = '4s'\n";

on_both_backends!(a_paused_container_fails_and_one_whose_client_has_ended_does_not);

fn a_paused_container_fails_and_one_whose_client_has_ended_does_not(backend: Backend) {
    let site = Site::new();
    let echo = example("echo");
    let app = site.app(&format!(
        "{}{TIMEOUT}groups.plain = {{ {IDLE} }}
        groups.script = {{ command = ['sh', '-c', 'sateen ready; sleep 600'], ready = 'signalled' }}
        groups.killed = {{ command = ['sh', '-c', '{echo} serve & echo $!; sleep 600'], ready = 'signalled' }}
        groups.echo = {{ command = ['{echo}', 'serve'], instances = 2, ready = 'signalled' }}",
        backend.setting()
    ));
    for container in ["script/0", "killed/0", "echo/0", "echo/1"] {
        app.when(container, |it| it["ready"] == true);
    }
    let _plain = Paused::new(app.pid("plain/0"));
    process::signal(app.logged("killed", "").parse().unwrap(), process::Signal::KILL);

    // The second time, the master that notices has never heard from it.
    for restarts in [1, 2] {
        let _paused = Paused::new(app.pid("echo/0"));
        if restarts == 2 {
            app.replace_master();
        }
        let restarted = app.when("echo/0", |it| it["restarts"] == restarts && it["ready"] == true);
        assert_eq!(restarted["exit"], "was killed after 4s without a heartbeat");
    }
    let stopped = app.events("container-stopped");
    assert!(
        stopped.iter().all(
            |it| json!([it["group"], it["instance"], it["failed"]]) == json!(["echo", 0, true])
        ),
        "{stopped:?}"
    );
}

#[test]
fn a_paused_server_takes_the_job_back_instead_of_hanging_it() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, TIMEOUT]);
    let (trainer, _paused) = (job.trainer(0), Paused::new(job.pid("servers/1")));
    trainer.step().unwrap_err();
    job.rewound(1);
    let events = site.sateen("events job").succeeds();
    assert_contains(events, "servers/1 was killed after 4s without a heartbeat");
}
