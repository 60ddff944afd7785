//! Giving back what has come for callers who had stopped waiting.

use brokerd_protocol::{Handle, Request};

use crate::connection::parcel::{Contents, Parcel};
use crate::connection::reply::Reply;
use crate::connection::transport::Transport;

#[derive(Default)]
pub struct Returns(Vec<Request<'static>>);

impl Returns {
    pub fn push(&mut self, request: Request<'static>) {
        self.0.push(request);
    }

    pub fn reply(&mut self, reply: Reply) {
        match reply {
            Reply::Opened(opened) => self.release([opened.handle]),
            Reply::Refs(handles) => self.release(handles),
            Reply::Blocks(blocks) => self.release(blocks.iter().map(|block| block.handle)),
            _ => {}
        }
    }

    pub fn parcel(&mut self, parcel: Parcel) {
        if parcel.ticket.is_some() {
            // It was only an offer.
            return;
        }
        if let Contents::Block(block) = parcel.contents {
            self.release([block.handle]);
        }
        self.release(parcel.extras.into_iter().flat_map(|extras| extras.refs));
        if parcel.claim != 0 {
            self.push(Request::ReleaseClaim { claim: parcel.claim });
        }
    }

    fn release(&mut self, handles: impl IntoIterator<Item = Handle>) {
        self.0.extend(handles.into_iter().map(|handle| Request::Release { handle }));
    }

    pub fn send(&mut self, transport: &mut Transport) {
        std::mem::take(&mut self.0).iter().for_each(|request| transport.tell(request));
    }
}
