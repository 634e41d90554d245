use super::*;

/// The handler with its defaults, beside servers that it looks at on time.
struct Watch {
    handler: Autoscale,
    state: State,
    now: Duration,
    shards: u32,
    settled: bool,
    most: u32,
    /// The share of its time that the trainer waits, the servers' load, and the steps a second.
    pace: (f64, f64, f64),
}

impl Watch {
    fn new() -> Self {
        let (handler, state) = (Autoscale::new(&mut Params::default()), State::default());
        Self {
            handler,
            state,
            now: Duration::ZERO,
            shards: 32,
            settled: true,
            most: 64,
            pace: (0.0, 0.0, 1.0),
        }
    }

    /// At servers that use these percentages of their limits.
    fn look(&mut self, used: &[u64]) -> Option<u32> {
        let server = |(instance, &memory_used)| Server {
            instance,
            shards: self.shards,
            memory_used,
            memory_limit: 100,
            load: self.pace.1,
        };
        let servers = Vec::from_iter((0..).zip(used).map(server));
        self.now += self.handler.every;
        let size = servers.len() as u32;
        let (pulls, _, speed) = self.pace;
        let trainers = vec![Trainer {
            group: "w".into(),
            instance: 0,
            compute: 1.0 - pulls,
            pulls,
            pushes: 0.0,
            others: 0.0,
            speed,
        }];
        let sight = Sight {
            now: self.now,
            servers,
            trainers,
            is_settled: self.settled,
            size,
            most: self.most,
        };
        self.handler.look(&mut self.state, &sight)
    }

    /// Each size that it asks for within `minutes`, with its second. `pace` depends on the size.
    fn run(
        &mut self,
        mut size: u32,
        minutes: u64,
        pace: impl Fn(u64, f64) -> (f64, f64, f64),
    ) -> Vec<(u64, u32)> {
        let began = self.now;
        let look = |_| {
            self.pace = pace((self.now - began).as_secs(), size.into());
            size = self.look(&vec![10; size as usize])?;
            Some(((self.now - began).as_secs(), size))
        };
        (0..30 * minutes).filter_map(look).collect()
    }

    /// Of two servers that are equally full: the use at which it first scales, and to what size.
    fn follow(&mut self, uses: impl IntoIterator<Item = u64>) -> Option<(u64, u32)> {
        uses.into_iter().find_map(|used| Some((used, self.look(&[used; 2])?)))
    }
}

#[test]
fn the_fullest_server_triggers_at_the_threshold() {
    let mut watch = Watch::new();
    assert_eq!(watch.look(&[10, 69]), None);
    assert_eq!(watch.look(&[10, 70]), Some(3));
}

#[test]
fn growth_triggers_a_cool_down_ahead_and_one_scaling_is_enough() {
    // A point in 2 s is 30 in the cool-down.
    let (used, size) = Watch::new().follow(0..70).unwrap();
    assert!((40..=41).contains(&used) && size == 3, "{used}, {size}");
    assert_eq!(Watch::new().follow(55..70), Some((60, 4)));
}

#[test]
fn a_server_that_grows_triggers_before_a_fuller_one() {
    let mut watch = Watch::new();
    assert_eq!((10..=20).step_by(2).find_map(|used| watch.look(&[60, used])), Some(4));
}

#[test]
fn staged_pushes_and_a_single_jump_are_no_trend() {
    assert_eq!(Watch::new().follow([40, 50, 40, 45, 55, 40, 60, 40, 40, 50, 60, 40]), None);
    assert_eq!(Watch::new().follow([[0; 8], [60; 8]].concat()), None);
}

#[test]
fn shards_count_whole() {
    // Four servers would do if shards could be cut, but some would hold two.
    let mut watch = Watch { shards: 3, ..Watch::new() };
    assert_eq!(watch.look(&[90, 90]), Some(6));
    let mut watch = Watch { shards: 1, ..Watch::new() };
    assert_eq!(watch.look(&[90, 90]), None);
}

#[test]
fn it_keeps_to_both_bounds() {
    assert_eq!(Watch::new().look(&[99; 6]), Some(8));
    assert_eq!(Watch { most: 7, ..Watch::new() }.look(&[99; 6]), Some(7));
    for used in [&[99; 8][..], &[99; 12], &[0; 4], &[]] {
        assert_eq!(Watch::new().look(used), None);
    }
}

#[test]
fn it_asks_again_only_after_the_cool_down() {
    let mut watch = Watch::new();
    assert_eq!(watch.look(&[75; 2]), Some(3));
    assert_eq!(watch.follow([75; 29]), None);
    assert_eq!(watch.look(&[75; 2]), Some(3));
}

#[test]
fn the_end_of_a_scaling_of_servers_starts_the_cool_down_again() {
    assert!(ends_a_scaling_of_servers("scale-finished", r#"{"group":"servers","to":3}"#));
    assert!(ends_a_scaling_of_servers("scale-rolled-back", r#"{"group":"servers","to":3}"#));
    assert!(!ends_a_scaling_of_servers("scale-finished", r#"{"group":"servers2","to":3}"#));
    assert!(!ends_a_scaling_of_servers("container-ready", r#"{"group":"servers"}"#));

    let mut watch = Watch::new();
    assert_eq!(watch.follow([75]), Some((75, 3)));
    assert_eq!(watch.follow([75; 20]), None);
    watch.state.cool_down(watch.now);
    assert_eq!(watch.follow([75; 29]), None);
    assert_eq!(watch.follow([75]), Some((75, 3)));
}

#[test]
fn unsettled_servers_cause_nothing_and_void_the_earlier_looks() {
    let mut watch = Watch::new();
    assert_eq!(watch.follow(50..55), None);
    watch.settled = false;
    assert_eq!(watch.follow([99]), None);
    watch.settled = true;
    assert_eq!(watch.follow(55..70), Some((60, 4)));
}

#[test]
fn another_number_of_servers_voids_the_earlier_looks() {
    let mut watch = Watch::new();
    assert_eq!(watch.follow(50..55), None);
    assert_eq!(watch.look(&[55; 3]), None);
}

#[test]
fn a_server_without_a_limit_is_never_full() {
    let server = Server { instance: 0, shards: 64, memory_used: 9, memory_limit: 0, load: 1.0 };
    let Watch { handler, mut state, now, .. } = Watch::new();
    let sight =
        Sight { now, servers: vec![server], trainers: vec![], is_settled: true, size: 1, most: 64 };
    assert_eq!(handler.look(&mut state, &sight), None);
}

fn sizes(asked: &[(u64, u32)]) -> Vec<u32> {
    asked.iter().map(|it| it.1).collect()
}

/// Servers that can do `each` of what the trainers would ask of them.
fn serving(each: f64) -> impl Fn(u64, f64) -> (f64, f64, f64) {
    move |_, size| ((1.0 - size * each).max(0.1), (0.8 / size / each).min(1.0), size * each)
}

#[test]
fn it_grows_while_trainers_wait_and_comes_back_to_the_chosen_size() {
    let mut watch = Watch::new();
    assert_eq!(sizes(&watch.run(2, 60, serving(0.11))), [3, 5]);
    assert_eq!(sizes(&watch.run(5, 60, serving(10.0))), [4, 3, 2]);
    assert_eq!(watch.run(3, 60, serving(10.0)), []);
    watch.handler.min = 1;
    assert_eq!(sizes(&watch.run(3, 60, serving(10.0))), [2, 1]);
}

#[test]
fn it_adds_no_servers_that_would_not_help() {
    assert_eq!(Watch::new().run(2, 60, |_, _| (0.9, 0.2, 1.0)), []);
    assert_eq!(Watch::new().run(2, 60, |_, _| (0.2, 0.9, 1.0)), []);
    assert_eq!(sizes(&Watch::new().run(2, 60, |_, _| (0.9, 0.9, 1.0))), [3]);
    let bursts = |second: u64, _| if second % 20 < 10 { (0.9, 0.9, 1.0) } else { (0.1, 0.1, 1.0) };
    assert_eq!(Watch::new().run(2, 60, bursts), []);
}

#[test]
fn a_load_that_comes_and_goes_soon_leaves_the_size_alone() {
    let phases = |second: u64, size| serving(if second % 400 < 200 { 0.2 } else { 10.0 })(0, size);
    let asked = Watch::new().run(2, 600, phases);
    assert_eq!(sizes(&asked), [3, 2, 3, 2, 3]);
}

#[test]
fn no_server_is_removed_whose_rows_would_not_fit() {
    for (used, expected) in [(30, Some(2)), (36, None)] {
        let mut watch = Watch::new();
        watch.handler.min = 1;
        assert_eq!((0..100).find_map(|_| watch.look(&[used; 3])), expected);
    }
}

#[test]
fn a_scaling_that_was_rolled_back_is_tried_again_and_noise_is_no_gain() {
    let mut watch = Watch { pace: (0.9, 0.9, 1.0), ..Watch::new() };
    assert_eq!(Vec::from_iter((0..50).filter_map(|_| watch.look(&[10; 2]))), [3, 3]);
    let noisy = |second: u64, _| (0.9, 0.9, if second % 600 < 300 { 1.0 } else { 1.3 });
    assert_eq!(sizes(&Watch::new().run(2, 60, noisy)), [3]);
}
