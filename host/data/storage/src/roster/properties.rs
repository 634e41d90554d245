//! The roster's changes and its copy for a learner, on seeded input.

use sateen_cases::{Case, check};
use sateen_model::{Amend, Hand, Pieces, Progress, Take};

use super::*;

fn request(case: &mut Case, step: u64) -> Request {
    let id = TrainerId { group: 0, instance: case.u32(..2) };
    let (trainer, pushed) = (Trainer { id, incarnation: 1 }, vec![ParameterId(case.number())]);
    let pieces = Pieces { name: case.text_of("ab", 1..2), size: 9, piece: 2, epochs: 2 };
    let (done, has_pushed) = (case.maybe(|it| it.u64(..3)), case.bool());
    let (kept, wants_more) = (case.list(..3, |it| it.u64(..3)), case.u8(..4) > 0);
    let hand = Hand { done, kept, wants_more, may_leave: case.bool() };
    match case.u8(..14) {
        0 => Request::Exit { trainer, leaves: case.bool(), retracts: case.bool() },
        1 => Request::Initialized(pushed[0]),
        2 => {
            Request::Switch(Switch { number: case.number(), optimizer: case.name(), stack: vec![] })
        }
        3..6 => Request::Admit(trainer),
        6..8 => Request::Take(Take { trainer, turn: 1, pieces, hand, has_pushed }),
        8..10 => Request::Amend(
            Amend { trainer, turn: case.u64(1..4), pushes: 0..1, dropped: None }.into(),
        ),
        _ => Request::End(trainer, Progress { pushed, ..Progress::at(step + 1) }),
    }
}

#[test]
fn a_copy_and_the_changes_after_it_give_the_same_roster() {
    check(1000, |case| {
        let mode = case.pick(&[Mode::Sync, Mode::Async, Mode::Bounded { staleness: 1 }]);
        let mut owner = Roster::new(mode, &[], &Position::default());
        let copied = case.u8(..15);
        for turn in 0..30 {
            if turn == copied {
                owner.changes_out.is_kept = true;
                owner.begin_copy();
            }
            let _ = owner.ask(&request(case, owner.step()));
            if let Some(key) = owner.closing().map(Closing::key).filter(|_| case.bool()) {
                owner.applied(key);
            }
        }
        let replay = |entry: &[u8]| {
            let mut backup = Roster::new(Mode::Sync, &[], &Position::default());
            backup.replay(entry, &Schemas::default()).map(|()| format!("{:?}", backup.shared))
        };
        let entry = owner.changes_out.take();
        assert_eq!(replay(&entry), Ok(format!("{:?}", owner.shared)));
        (0..10).for_each(|_| _ = replay(&case.damage(&entry)));
    });
}
