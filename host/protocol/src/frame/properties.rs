//! A frame arrives as it was sent, and damage to it gives an error or a frame no larger than it.

use sateen_cases::{Case, check};
use sateen_model::{Action, Edit, Moment, Overrides, ParameterId};

use super::*;
use crate::pack;

fn encoded(frame: &Frame<'_>) -> (Vec<u8>, Vec<u8>) {
    let mut words = vec![0u64; frame.bulk_len().div_ceil(8)];
    let bulk = &mut bytemuck::cast_slice_mut(&mut words)[..frame.bulk_len()];
    frame.write_bulk(bulk);
    (pack(&frame.head).unwrap(), bulk.to_vec())
}

fn decoded<T>(head: &[u8], bulk: &[u8], read: impl Fn(Frame<'_>) -> T) -> Result<T, Malformed> {
    let words: Vec<u64> = bytemuck::pod_collect_to_vec(bulk);
    Frame::decode(head, &bytemuck::cast_slice(&words)[..bulk.len()], &mut vec![7.0]).map(read)
}

fn intent(case: &mut Case) -> Intent {
    let id = PushId { trainer: Trainer::default(), sequence: case.number() };
    let stamp = Stamp { id, settled: case.number(), step: case.number() };
    let edit = Edit { action: Action::SetSlot(case.text()), moment: Moment::Amendment };
    let tuned = Purpose::Gradient(Overrides::from([(case.text(), vec![case.f64()])]).into());
    let purpose = case.pick(&[Purpose::default(), Purpose::Edit(edit), tuned]);
    case.pick(&[
        Intent::Pull { step: stamp.step },
        Intent::Refresh { step: stamp.step },
        Intent::Initialize,
        Intent::Push(stamp, purpose.clone()),
        Intent::Reserve(id, purpose),
        Intent::Release(id),
    ])
}

#[test]
fn a_frame_holds_no_more_than_was_sent() {
    check(3000, |case| {
        let contents = case.list(..4, |it| {
            it.list(..4, |it| {
                (it.list(..5, Case::number), it.list(..7, |it| f32::from(it.i8(..)) / 4.0))
            })
        });
        let mut frame = Frame::default();
        for parts in &contents {
            let id = ParameterId(case.number());
            let parameter = ParameterRef { id, generation: case.number() };
            let precision =
                case.pick(&[Precision::Float32, Precision::Float16, Precision::Bfloat16]);
            let intent = intent(case);
            let parts = parts.iter().map(|(keys, values)| {
                let [shard, index] = [(); 2].map(|()| case.number() as u32);
                Part { shard: ShardId(shard), index, keys, values }
            });
            frame.add((parameter, precision), intent, parts);
        }
        frame.head.end = case.maybe(|it| (Trainer::default(), Progress::at(it.number())));
        let (head, bulk) = encoded(&frame);
        decoded(&head, &bulk, |read| assert_eq!(read, frame)).unwrap();
        for _ in 0..8 {
            for (head, bulk) in [(&case.damage(&head), &bulk), (&head, &case.damage(&bulk))] {
                let _ = decoded(head, bulk, |read| assert_eq!(read.bulk_len(), bulk.len()));
            }
        }
    });
}

#[test]
fn a_frame_can_have_8192_parts() {
    let read = |sections, parts| {
        let mut frame = Frame::default();
        for _ in 0..sections {
            frame.add(Default::default(), Intent::Initialize, vec![Part::default(); parts]);
        }
        let (head, bulk) = encoded(&frame);
        decoded(&head, &bulk, |read| read.parts.len())
    };
    assert_eq!([read(1, 8192).unwrap(), read(8192, 1).unwrap()], [8192; 2]);
    for refused in [read(1, 8193), read(8193, 0)] {
        assert!(refused.unwrap_err().to_string().contains("at most 8192 parts"));
    }
}
