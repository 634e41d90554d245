use sateen_simulator::{Event, Safeguard, run, run_all};

#[test]
fn a_thousand_seeds_exercise_everything_and_violate_nothing() {
    let tally = run_all(0..1000, None).unwrap_or_else(|it| panic!("{it}"));
    println!("{tally}");
    for event in Event::ALL {
        assert!(tally[event] > 0, "no seed has exercised {event:?}");
    }
}

#[test]
fn a_seed_repeats_exactly() {
    let runs = || Vec::from_iter((0..20).map(|seed| run(seed, None, false)));
    let first = runs();
    assert_eq!(first, std::thread::spawn(runs).join().unwrap());
    assert_ne!(first[0], first[1]);
}

/// Some seed must fail with `words`, repeat that, and pass with all safeguards.
fn assert_missed(off: Safeguard, words: &str) {
    let mut first = 0;
    let violation = loop {
        let violation = run_all(first..5000, Some(off)).expect_err("no seed has missed it");
        first = violation.seed + 1;
        if violation.what.contains(words) {
            break violation;
        }
    };
    assert_eq!(run(violation.seed, Some(off), false).as_ref(), Err(&violation));
    assert!(run(violation.seed, None, false).is_ok());
}

#[test]
fn without_duplicate_detection_a_push_is_applied_twice() {
    assert_missed(Safeguard::Duplicates, "is applied 2 times");
}

#[test]
fn without_fencing_a_shard_has_two_owners() {
    assert_missed(Safeguard::Fencing, "has two owners");
}

#[test]
fn without_catch_up_an_acknowledged_push_is_lost() {
    assert_missed(Safeguard::CatchUp, "is applied 0 times");
}

#[test]
fn without_whole_steps_a_follower_shows_half_of_one() {
    assert_missed(Safeguard::WholeSteps, ", the follower has");
}
