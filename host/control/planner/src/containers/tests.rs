mod world;

use sateen_job_file::JobFile;
use sateen_status::JobState;

use super::*;

const GRACE: Duration = Duration::from_secs(10);

fn job(text: &str) -> Job {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("name = 'job'\n{text}")).unwrap();
    JobFile::load(file.path(), &[]).unwrap_or_else(|problems| panic!("{problems}\n{text}")).job
}

fn status(code: i32) -> Exit {
    Exit::Status { code, last_words: None }
}

/// In [`Story::training`], the server's launch is the first.
fn signal(id: &ContainerId, signal: Signal) -> Action {
    Action::Signal(LaunchId { id: id.clone(), launch: 1 + u64::from(id.group != SERVERS) }, signal)
}

/// A planner on one node, whose containers are placed and launched at once.
struct Story(Planner);

impl Story {
    fn begin(text: &str) -> Self {
        let mut story = Self(Planner::new(&job(text), 64, vec![Node::default()]));
        story.after(Input::Begin);
        story
    }

    /// One server and one trainer, both running.
    fn training() -> (Self, ContainerId, ContainerId) {
        let mut story = Self::begin("groups.w = { command = ['a'], trainer = true }");
        let (server, trainer) = (ContainerId::new(SERVERS, 0), ContainerId::new("w", 0));
        assert_eq!(
            story.after(Input::Reached(server.clone(), Readiness::Signalled)),
            [Action::Assign]
        );
        assert_eq!(story.0.state(), JobState::Starting);
        story.after(Input::Assigned);
        assert_eq!(story.0.state(), JobState::Running);
        (story, server, trainer)
    }

    fn after(&mut self, input: Input) -> Vec<Action> {
        self.0.observe(input, self.0.now);
        self.at(self.0.now)
    }

    /// The actions other than placing, launching and recording.
    fn at(&mut self, now: Time) -> Vec<Action> {
        let mut rest = Vec::new();
        for action in self.0.plan(now) {
            let ranking = Ok(Ranking { verdicts: vec![Ok(0.0)], ask_again: None });
            match action {
                Action::Place { policy, .. } => {
                    rest.extend(self.after(Input::Ranked { policy, ranking }))
                }
                Action::Launch { which, .. } => {
                    rest.extend(self.after(Input::Launched(which.id, 1)))
                }
                Action::Record(_) => {}
                action => rest.push(action),
            }
        }
        rest
    }
}

#[test]
fn the_time_that_a_server_waits_in_a_queue_does_not_count_against_its_start() {
    let mut story = Story::begin("training.timeout = '10s'\n[servers]");
    story.at(Duration::from_secs(9));
    story.after(Input::Queued(ContainerId::new(SERVERS, 0), "others come first".into()));
    story.at(Duration::from_secs(18));
    assert_eq!(story.0.reason(), None);
    story.at(Duration::from_secs(19));
    assert!(story.0.reason().unwrap().contains("the servers were not ready"));
}

#[test]
fn servers_stop_only_after_the_last_checkpoint() {
    let (mut story, server, trainer) = Story::training();
    let settle = Action::ReportExit { trainer: trainer.clone(), leaves: true };
    assert_eq!(story.after(Input::Exited(trainer.clone(), status(0))), [settle]);
    assert_eq!(story.after(Input::ExitReported(trainer)), [Action::Save { completed: true }]);
    assert_eq!(story.after(Input::Saved(Ok(()))), [signal(&server, Signal::Terminate)]);
    assert_eq!(story.after(Input::Exited(server, status(0))), []);
    assert_eq!(story.0.outcome(), Some(JobState::Completed));
}

#[test]
fn a_container_is_asked_then_signalled_then_killed() {
    for (listens, signalled) in [(false, Time::ZERO), (true, GRACE / 2)] {
        let (mut story, _, trainer) = Story::training();
        if listens {
            story.after(Input::Listening(trainer.clone()));
            assert_eq!(story.after(Input::Stop { force: false }), []);
            assert_eq!(story.0.deadline(), Some(signalled));
        }
        story.0.observe(Input::Stop { force: false }, Time::ZERO);
        assert_eq!(story.at(signalled), [signal(&trainer, Signal::Terminate)]);
        assert_eq!(story.0.deadline(), Some(GRACE));
        assert_eq!(story.at(GRACE), [signal(&trainer, Signal::Kill)]);
    }
}

#[test]
fn a_fault_explains_the_failure_that_it_caused_even_if_it_is_seen_later() {
    let (mut story, server, trainer) = Story::training();
    story.after(Input::GaveUp(trainer.clone(), "no answer".into()));
    story.after(Input::Exited(trainer, status(1)));
    let actions = story.after(Input::Broken("the plugin trapped".into()));
    assert_eq!(actions, [signal(&server, Signal::Terminate)]);
    assert_eq!(story.0.reason(), Some("the plugin trapped"));
}

#[test]
fn servers_that_never_get_ready_fail_the_job() {
    let mut story = Story::begin("groups.w = { command = ['a'], trainer = true }");
    while !story.0.is_ending() {
        story.at(story.0.deadline().unwrap());
    }
    assert!(story.0.reason().unwrap().contains("not ready within 1800s"));
}

#[test]
fn the_pause_before_a_restart_doubles_and_a_steady_run_resets_it() {
    let mut story = Story::begin("groups.w = { command = ['a'], max_restarts = 99 }");
    let id = ContainerId::new("w", 0);
    let mut crash_after = |seconds: u64| {
        let crashed = story.0.now + Duration::from_secs(seconds);
        story.at(crashed);
        story.after(Input::Exited(id.clone(), status(1)));
        while story.0.launch_of(&id) == Ok(None) {
            story.at(story.0.deadline().unwrap());
        }
        (story.0.now - crashed).as_millis()
    };
    let pauses = [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 60, 1].map(&mut crash_after);
    assert_eq!(pauses, [0, 250, 500, 1000, 2000, 4000, 8000, 16_000, 30_000, 30_000, 0, 250]);
}

/// The story's one server has all the shards, and keeps them.
fn announce(story: &mut Story, id: u32) -> Vec<Action> {
    story.after(Input::Announced(ContainerId::new(SERVERS, id), String::new()));
    let (view, holders) = (story.0.view(), [sateen_model::ServerId(1)].into());
    let census = sateen_fleet::ShardProgress { is_settled: id == 0, ..Default::default() };
    story.after(Input::Shards(Shards { view, census, holders }))
}

#[test]
fn a_scaling_gives_way_to_the_handover_of_an_evicted_server() {
    let (mut story, server, _) = Story::training();
    announce(&mut story, 0);
    let (ticket, change) = (Ticket(1), Change::Scale { group: SERVERS.into(), instances: 3 });
    story.after(Input::Change { ticket, change, limit: Duration::from_secs(3600) });
    assert_eq!([1, 2].map(|id| announce(&mut story, id)), [[], []]);

    let actions = story.after(Input::Evicted(server));
    let [Action::Answer(Ticket(1), Err(why))] = &actions[..] else { panic!("{actions:?}") };
    assert!(why.to_string().contains("servers/0 is being evicted"), "{why}");
    story.at(Time::ZERO);
    let leaves = story.0.view().servers.into_values().map(|it| it.leaves);
    assert_eq!(Vec::from_iter(leaves), [true, false, true], "the second is the spare");
}

#[test]
fn the_spare_of_an_evicted_server_may_take_longer_than_the_launch_timeout() {
    let (mut story, server, _) = Story::training();
    announce(&mut story, 0);
    story.after(Input::Evicted(server));
    for second in 1..120 {
        assert_eq!(story.at(Duration::from_secs(second)), [], "after {second} s");
        assert_eq!(story.0.size(SERVERS), Ok(2));
    }
}

#[test]
fn an_idle_job_has_no_deadline() {
    assert_eq!(Story::training().0.0.deadline(), None);
}

#[test]
fn released_records_keep_each_container_on_its_node_when_the_cluster_lists_them_otherwise() {
    let fixture = std::fs::read("../../../tests/fixtures/released/planner-nodes-1.json").unwrap();
    let (job, records) =
        (job("groups.w.command = ['a']"), serde_json::from_slice(&fixture).unwrap());
    let now = ["west-1", "new", "east-1"].map(|name| Node { name: name.into(), ..Node::default() });
    let mut planner = Planner::restore(&job, 0, now.to_vec(), &records).unwrap();
    planner.observe(Input::Nodes(now.map(Into::into).into()), Time::ZERO);
    assert_eq!(planner.nodes.names(), ["gone", "east-1", "west-1", "new"]);
    let instance::Phase::Alive(life) = &planner.groups[0].instances[0].phase else { panic!() };
    assert_eq!(planner.nodes.name(life.node), "west-1");
}
