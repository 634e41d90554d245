use std::collections::BTreeSet;

use sateen_model::Mode;
use sateen_spec::{Group, Servers};

use super::*;

fn job(servers: u32, groups: &[(&str, u32, bool, bool)]) -> Job {
    let group = |&(name, instances, trainer, service): &(&str, u32, bool, bool)| Group {
        name: name.into(),
        command: vec![],
        instances,
        trainer,
        service,
        env: BTreeMap::new(),
    };
    Job {
        name: "job".into(),
        folder: "/".into(),
        mode: Mode::Sync,
        seed: 0,
        timeout: Duration::from_secs(3600),
        optimizers: BTreeMap::new(),
        servers: (servers > 0).then_some(Servers {
            instances: servers,
            shards: None,
            memory: None,
        }),
        groups: groups.iter().map(group).collect(),
        checkpoints: Default::default(),
    }
}

fn status(code: i32) -> Exit {
    Exit::Status { code, last_words: None }
}

fn launched(id: &ContainerId) -> Event {
    Event::Launched(id.clone(), Placed { node: "n".into(), pid: 1 })
}

fn after(planner: &mut Planner, event: Event) -> Vec<Action> {
    planner.observe(event);
    planner.plan(Time::ZERO)
}

/// One server and one trainer, both running.
fn running() -> (Planner, ContainerId, ContainerId) {
    let mut planner = Planner::new(&job(1, &[("w", 1, true, false)]));
    let (server, trainer) = (ContainerId::new(SERVERS, 0), ContainerId::new("w", 0));
    assert_eq!(planner.plan(Time::ZERO), [Action::Launch(server.clone())]);
    assert_eq!(after(&mut planner, launched(&server)), []);
    assert_eq!(after(&mut planner, Event::Published(0)), [Action::Assign]);
    assert_eq!(after(&mut planner, Event::Assigned), [Action::Launch(trainer.clone())]);
    assert_eq!(after(&mut planner, launched(&trainer)), []);
    assert_eq!(planner.state(), JobState::Running);
    (planner, server, trainer)
}

#[test]
fn servers_stop_only_after_the_last_checkpoint() {
    let (mut planner, server, trainer) = running();
    let settle = Action::Settle { trainer: trainer.clone(), leaves: true };
    assert_eq!(after(&mut planner, Event::Exited(trainer.clone(), status(0))), [settle]);
    assert_eq!(after(&mut planner, Event::Settled(trainer)), [Action::Save { completed: true }]);
    assert_eq!(
        after(&mut planner, Event::Saved(Ok(()))),
        [Action::Signal(server.clone(), Signal::Terminate)]
    );
    assert_eq!(after(&mut planner, Event::Exited(server, status(0))), []);
    assert_eq!(planner.state(), JobState::Completed);
}

#[test]
fn a_container_that_ignores_sigterm_is_killed_after_the_grace_period() {
    let (mut planner, _, trainer) = running();
    let stop = after(&mut planner, Event::Stop { force: false });
    assert_eq!(stop, [Action::Signal(trainer.clone(), Signal::Terminate)]);
    assert_eq!((planner.deadline(), planner.plan(GRACE / 2)), (Some(GRACE), vec![]));
    assert_eq!(planner.plan(GRACE), [Action::Signal(trainer, Signal::Kill)]);
}

#[test]
fn a_fault_explains_the_failure_that_it_caused_even_if_it_is_seen_later() {
    let (mut planner, server, trainer) = running();
    after(&mut planner, Event::Exited(trainer, status(1)));
    let actions = after(&mut planner, Event::Broken("the plugin trapped".into()));
    assert_eq!(actions, [Action::Signal(server, Signal::Terminate)]);
    assert_eq!(planner.reason(), Some("the plugin trapped"));
}

#[test]
fn servers_that_never_get_ready_fail_the_job() {
    let mut planner = Planner::new(&job(1, &[("w", 1, true, false)]));
    planner.plan(Time::ZERO);
    planner.plan(planner.deadline().unwrap());
    assert!(planner.reason().unwrap().contains("not ready within 3600s"));
}

/// An executor that answers in a random order, in a world where anything can die at any time.
#[test]
fn every_job_ends_with_nothing_running_and_completes_only_when_saved() {
    let mut seen = BTreeSet::new();
    for seed in 0..3000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let servers = random.u32(..3);
        let groups = [("a", random.u32(1..3), servers > 0, false), ("b", 1, false, random.bool())];
        let mut planner = Planner::new(&job(servers, &groups));
        let (mut now, mut answers, mut saved) = (Time::ZERO, Vec::new(), false);
        let (mut ever, mut alive) = (BTreeSet::new(), Vec::new());
        for turn in 0.. {
            for action in planner.plan(now) {
                match action {
                    Action::Launch(id) => {
                        assert!(ever.insert(id.clone()), "seed {seed}: {id} ran twice");
                        answers.push(launched(&id));
                    }
                    Action::Signal(id, signal) => {
                        if (signal == Signal::Kill || random.bool()) && alive.contains(&id) {
                            alive.retain(|other| *other != id);
                            answers.push(Event::Exited(id, Exit::Signal(9)));
                        }
                    }
                    Action::Assign => answers.push(Event::Assigned),
                    Action::Settle { trainer, .. } => answers.push(Event::Settled(trainer)),
                    Action::Save { .. } => {
                        assert!(alive.iter().all(|id| id.group == SERVERS), "seed {seed}");
                        answers.push(Event::Saved(if random.u8(..9) > 0 {
                            Ok(())
                        } else {
                            Err("full".into())
                        }));
                    }
                }
            }
            if planner.state().is_final() {
                break;
            }
            assert!(turn < 10_000, "seed {seed}: the job hangs");
            let victim = (!alive.is_empty()).then(|| random.usize(..alive.len()));
            let event = match (random.u8(..100), victim) {
                (0, _) => Event::Stop { force: random.bool() },
                (1, Some(victim)) => Event::Exited(alive.remove(victim), status(1)),
                (2..30, Some(victim)) if alive[victim].group != SERVERS => {
                    Event::Exited(alive.remove(victim), status(0))
                }
                _ if answers.is_empty() => {
                    now = planner.deadline().unwrap_or(now);
                    continue;
                }
                _ => answers.remove(random.usize(..answers.len())),
            };
            saved |= event == Event::Saved(Ok(()));
            if let Event::Launched(id, _) = &event {
                alive.push(id.clone());
                answers.extend((id.group == SERVERS).then_some(Event::Published(id.instance)));
            }
            planner.observe(event);
        }
        assert!(alive.is_empty(), "seed {seed}: {alive:?} outlive the job");
        assert!(planner.state() != JobState::Completed || saved || servers == 0, "seed {seed}");
        seen.insert(planner.state().to_string());
    }
    assert_eq!(seen.len(), 3, "the seeds reach every ending");
}
