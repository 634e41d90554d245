//! The framing of a log's entries, on seeded input.

use sateen_cases::check;

use super::*;

const OWNER: ServerId = ServerId(1);
const BACKUP: ServerId = ServerId(2);

/// An owner that has heard from its backup, and that backup.
fn pair() -> [Log; 2] {
    let holders = Holders { copies: vec![OWNER, BACKUP], term: Epoch(1), learner: None };
    let [mut owner, backup] = [OWNER, BACKUP].map(|own| {
        let mut log = Log::new(ShardId(0));
        log.follow(own, &holders);
        log
    });
    take_in(&mut owner, BACKUP, &backup.outgoing(OWNER, 0).unwrap());
    [owner, backup]
}

fn take_in(log: &mut Log, from: ServerId, append: &Append) -> (Vec<Vec<u8>>, Extent) {
    let append = &append.with(&append.bytes);
    log.receive(from, append).unwrap();
    (log.unread(append).into_iter().map(Vec::from).collect(), log.answer(from, append))
}

#[test]
fn entries_come_once_however_they_are_cut_and_damage_yields_no_more_than_was_sent() {
    check(1000, |case| {
        let ([mut owner, mut backup], [_, mut misled]) = (pair(), pair());
        let (entries, mut read) = (case.list(..6, |it| it.bytes(..40)), Vec::new());
        entries.iter().for_each(|entry| owner.append(entry, false));
        let mut room = 0;
        while let Some(mut append) = owner.outgoing(BACKUP, case.usize(1..60)) {
            let (whole, extent) = take_in(&mut backup, OWNER, &append);
            read.extend(whole);
            // Otherwise the answer is lost, and the stretch comes again.
            if case.bool() {
                owner.acknowledged(BACKUP, append.term, extent);
            }

            match case.u8(..4) {
                0 => (append.at, append.shared) = (case.number(), case.number()),
                1 => append.bytes = case.damage(&append.bytes),
                _ => {}
            }
            room += append.bytes.len() as u64;
            let (_, extent) = take_in(&mut misled, OWNER, &append);
            assert!(extent.whole <= extent.received && extent.received <= room);
        }
        assert_eq!(read, entries);
    });
}
