//! Any bytes as a frame. What decodes must survive being encoded and decoded again.
#![no_main]

use brokerd_protocol::wire::{PREFIX_BYTES, split_frame};
use brokerd_protocol::{Event, Request};

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    if let (id, Ok(request)) = Request::decode(body) {
        let mut frame = Vec::new();
        request.encode(id, &mut frame);
        let (id_again, again) = Request::decode(body_of(&frame));
        assert_eq!((id_again, again.unwrap()), (id, request));
    }
    if let Ok((id, event)) = Event::decode(body) {
        let mut frame = Vec::new();
        event.encode(id, &mut frame);
        assert_eq!(Event::decode(body_of(&frame)).unwrap(), (id, event));
    }
});

/// A frame is there with its last byte and no sooner, unless it is over the limit.
fn body_of(frame: &[u8]) -> &[u8] {
    let len = frame.len() - PREFIX_BYTES;
    assert!(split_frame(frame, len - 1).is_err());
    assert_eq!(split_frame(&frame[..frame.len() - 1], len).unwrap(), None);
    split_frame(frame, len).unwrap().unwrap()
}
