use super::*;

/// The handler with its defaults, beside servers that it looks at on time.
struct Watch {
    handler: Autoscale,
    state: State,
    now: Duration,
    shards: u32,
    settled: bool,
    most: u32,
}

impl Watch {
    fn new() -> Self {
        let (handler, state) = (Autoscale::new(&mut Params::default()), State::default());
        Self { handler, state, now: Duration::ZERO, shards: 32, settled: true, most: 64 }
    }

    /// At servers that use these percentages of their limits.
    fn look(&mut self, used: &[u64]) -> Option<u32> {
        let server = |(instance, &memory_used)| Server {
            instance,
            shards: self.shards,
            memory_used,
            memory_limit: 100,
            load: 0.0,
        };
        let servers = Vec::from_iter((0..).zip(used).map(server));
        self.now += self.handler.every;
        let size = servers.len() as u32;
        self.handler.look(&mut self.state, self.now, &servers, self.settled, size, self.most)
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
fn it_keeps_to_both_bounds_and_never_scales_in() {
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
    assert_eq!(handler.look(&mut state, now, &[server], true, 1, 64), None);
}
