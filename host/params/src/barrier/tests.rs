use super::*;

fn trainer(instance: u32) -> Trainer {
    Trainer { id: TrainerId { group: 0, instance }, incarnation: 1 }
}

fn barrier(mode: Mode, trainers: u32) -> Barrier {
    Barrier::new(mode, (0..trainers).map(|instance| (trainer(instance).id, 0)), 0)
}

fn ended(ended: u64) -> Progress {
    Progress { ended, pushed: vec![ParameterId(ended)] }
}

/// Applies what is due, and returns who counted in it.
fn close(barrier: &mut Barrier) -> Option<Vec<u32>> {
    let closing = barrier.close()?;
    barrier.applied();
    Some(closing.trainers.iter().map(|trainer| trainer.id.instance).collect())
}

#[test]
fn a_repeated_end_counts_once() {
    let mut barrier = barrier(Mode::Sync, 2);
    barrier.end(trainer(0), ended(1)).unwrap();
    barrier.end(trainer(0), ended(1)).unwrap();
    assert_eq!(close(&mut barrier), None);
    barrier.end(trainer(1), ended(1)).unwrap();
    assert_eq!(close(&mut barrier), Some(vec![0, 1]));
    barrier.end(trainer(1), ended(1)).unwrap();
    assert_eq!((close(&mut barrier), barrier.step()), (None, 1));
}

#[test]
fn a_step_cannot_be_skipped_or_begun_early() {
    let mut barrier = barrier(Mode::Sync, 2);
    assert!(barrier.end(trainer(0), ended(2)).is_err());
    assert!(barrier.end(trainer(0), ended(0)).is_err());
    assert!(barrier.end(trainer(2), ended(1)).is_err());
    barrier.end(trainer(0), ended(1)).unwrap();
    assert!(barrier.admit(trainer(0), 1).is_err());
}

#[test]
fn bounded_trainers_wait_for_the_slowest_that_is_left() {
    let mut barrier = barrier(Mode::Bounded { staleness: 2 }, 2);
    (1..=3).for_each(|step| barrier.end(trainer(0), ended(step)).unwrap());
    assert!(barrier.may_go_on(2) && !barrier.may_go_on(3));
    barrier.leave(trainer(1)).unwrap();
    assert!(barrier.may_go_on(3));
}

#[test]
fn a_hold_stops_steps_until_it_moves_or_ends() {
    let mut barrier = barrier(Mode::Sync, 1);
    let (hold, step) = barrier.hold();
    barrier.end(trainer(0), ended(1)).unwrap();
    assert_eq!((step, close(&mut barrier)), (0, None));
    barrier.move_hold(hold, 1).unwrap();
    assert!(close(&mut barrier).is_some());
    barrier.end(trainer(0), ended(2)).unwrap();
    assert_eq!(close(&mut barrier), None);
    barrier.release(hold);
    assert!(close(&mut barrier).is_some());
}

#[test]
fn a_pin_outlasts_other_holds_and_waits_for_no_step_that_they_forbid() {
    let mut barrier = barrier(Mode::Sync, 1);
    barrier.hold();
    barrier.end(trainer(0), ended(1)).unwrap();
    assert_eq!(barrier.pin(), 0);
    barrier.release_all();
    assert_eq!((barrier.pin(), close(&mut barrier)), (0, None));
    barrier.release(HoldId::PIN);
    assert!(close(&mut barrier).is_some());
}

#[test]
fn the_first_trainer_to_want_a_tensor_in_a_step_initializes_it() {
    let mut barrier = barrier(Mode::Sync, 3);
    let may = |barrier: &Barrier| [0, 1, 2].map(|i| barrier.may_initialize(Some(trainer(i).id)));
    assert_eq!(may(&barrier), [true, false, false]);
    barrier.end(trainer(0), ended(1)).unwrap();
    assert_eq!(may(&barrier), [true, true, false]);
    assert!(!barrier.may_initialize(None));
}

/// Trainers end steps on three servers in a random order, repeat messages, and die at any point.
#[test]
fn servers_close_the_same_steps_whatever_the_order_and_whoever_dies() {
    for seed in 0..2000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut servers = [(); 3].map(|()| (barrier(Mode::Sync, 3), Vec::new()));
        let mut alive = vec![(0, 1), (1, 1), (2, 1)];
        let mut returned = Vec::new();
        while !alive.is_empty() {
            let place = random.usize(..alive.len());
            let (instance, step) = alive[place];
            if random.u32(..40) == 0 {
                let seen = servers
                    .iter_mut()
                    .map(|(server, _)| server.fence(trainer(instance)).unwrap().0);
                let furthest = seen.max_by_key(|progress| progress.ended).unwrap();
                for (server, _) in &mut servers {
                    server.settle(trainer(instance), furthest.clone(), true).unwrap();
                    assert!(server.end(trainer(instance), ended(step)).is_err());
                }
                alive.remove(place);
            } else if servers.iter().all(|(server, _)| server.may_go_on(step)) {
                returned.push((instance, step));
                alive[place].1 += 1;
            } else {
                servers[random.usize(..3)].0.end(trainer(instance), ended(step)).unwrap();
            }
            for (server, closed) in &mut servers {
                if let Some(closing) = server.close() {
                    server.applied();
                    closed.push(closing);
                }
            }
        }
        let closed = &servers[0].1;
        assert!(
            servers.iter().all(|(server, own)| server.is_over() && own == closed),
            "seed {seed}"
        );
        for (instance, step) in returned {
            assert!(closed[step as usize - 1].trainers.contains(&trainer(instance)), "seed {seed}");
        }
    }
}
