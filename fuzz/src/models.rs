//! The gateway's readers of the model APIs.

use turnguard::channel::gateway::Fault;
use turnguard::channel::gateway::api::{
    Api, Chat, Gemini, HistoryItem, Judge, Messages, Responses, ToolCall,
};
use turnguard::channel::gateway::filter::StreamFilter;
use turnguard::channel::gateway::frame::Framing;
use turnguard::channel::json::{self, JsonText};

use crate::pieces;

const APIS: [&dyn Api; 4] = [&Chat, &Gemini, &Messages, &Responses];

/// What an enforcing judge does with a call that holds `K_DENY`.
#[derive(Clone, Copy)]
enum Ruling {
    Allow,
    Refuse,
    /// The reply has been filtered already.
    Panic,
}

impl Judge for Ruling {
    fn refusal(&mut self, call: &ToolCall) -> Option<String> {
        match self {
            _ if !call.arguments.to_string().contains("K_DENY") => None,
            Self::Allow => None,
            Self::Refuse => Some("refused".into()),
            Self::Panic => panic!("a denied call is left: {call:?}"),
        }
    }

    fn reason(&self, _: &ToolCall) -> String {
        "refused".into()
    }

    fn is_enforcing(&self) -> bool {
        !matches!(self, Self::Allow)
    }

    fn is_parsed(&self) -> bool {
        false
    }

    fn tolerate(&self, fault: Fault) -> Result<(), Fault> {
        Err(fault)
    }
}

/// Chunking changes nothing, what is allowed passes byte for byte, and what was filtered holds no denied call.
pub fn model_stream(data: &[u8]) {
    for api in APIS {
        let filter = |ruling: Ruling, mut chunks: &mut dyn Iterator<Item = &[u8]>| {
            let mut filter = StreamFilter::new(api, Framing::ServerSent, ruling);
            let pushed = (&mut chunks).try_for_each(|chunk| filter.push(chunk));
            let is_whole = pushed.and_then(|()| filter.finish()).is_ok() && !filter.has_failed();
            (filter.output, is_whole)
        };
        let whole = |ruling, stream: &[u8]| filter(ruling, &mut [stream].into_iter());
        let (allowed, is_whole) = whole(Ruling::Allow, data);
        // A last event that cannot be read is left out, and one that can is given its blank line.
        assert!(!is_whole || data.starts_with(&allowed) || allowed.starts_with(data));

        let (filtered, is_whole) = whole(Ruling::Refuse, data);
        let in_pieces = filter(Ruling::Refuse, &mut pieces(data));
        // A line feed that is cut from its carriage return stays behind when its event is replaced.
        let lines =
            |text: &[u8]| Vec::from_iter(text.iter().copied().filter(|byte| *byte != b'\n'));
        assert_eq!((lines(&filtered), is_whole), (lines(&in_pieces.0), in_pieces.1));
        whole(Ruling::Panic, &filtered);

        if let Some(reply) = Framing::ServerSent.frames(data).and_then(|it| api.assemble(&it)) {
            follow_up(api, &reply);
        }
        _ = StreamFilter::new(api, Framing::Amazon, Ruling::Refuse).push(data);
    }
}

/// As a request, each result can be replaced in its place. As a reply, it holds no denied call once it is judged.
pub fn model_message(data: &[u8]) {
    let Ok(message) = json::read(data) else { return };
    for api in APIS {
        let results = |request| {
            let entries = api.entries(request).unwrap_or_default().into_iter();
            entries.filter_map(
                |entry| if let HistoryItem::Result(it) = entry { Some(it) } else { None },
            )
        };
        let withheld =
            results(message).map(|it| (it.holder, it.holder.with(it.member, "withheld")));
        let request = message.replace(withheld);
        let request = request.as_ref().map_or(message, |request| request.view());
        json::read(request.source().as_bytes()).expect("the request stays valid");
        let left = results(request).filter(|it| it.holder.get(it.member) == "withheld");
        assert_eq!(left.count(), results(message).count());

        follow_up(api, &message.into());
        assert!(!matches!(api.judge_whole(message, &mut Ruling::Allow), Ok(Some(_))));
        let Ok(reply) = api.judge_whole(message, &mut Ruling::Refuse) else { continue };
        let reply = reply.as_ref().map_or(message, |reply| reply.view());
        let reply = json::read(reply.source().as_bytes()).expect("the reply stays valid");
        api.judge_whole(reply, &mut Ruling::Panic).expect("it has no more calls than before");
    }
}

/// Whatever is made of a reply to go on after a refusal is valid JSON.
fn follow_up(api: &dyn Api, reply: &JsonText) {
    let reply = reply.view();
    let made =
        [api.follow_up(reply, reply, &Ruling::Refuse), api.mend(reply, Some("id"), vec![0.into()])];
    for text in
        made.into_iter().flatten().chain([api.merge(reply, reply), api.refusal_reply(reply, "")])
    {
        json::read(&text.into_bytes()).expect("it is valid");
    }
}
