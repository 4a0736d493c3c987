//! `flotilla chat`: a conversation in the terminal, or over a pipe.

use std::io::{self, BufRead, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value, json};
use tokio::sync::mpsc;

use crate::client::{Client, ServerArgs, error_message};
use crate::picture;

const HELP: &str = "/image FILE attaches a picture, /clear starts over and /exit leaves. \
                    End a line with \\ to go on. Ctrl-C stops an answer.";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: ServerArgs,
    /// Send this one message, print the answer and exit
    #[arg(long, short = 'q', env = "FLOTILLA_MESSAGE", alias = "quick", allow_hyphen_values = true)]
    message: Option<String>,
    /// A picture for the first message, as a file or a URL; repeat it for several
    #[arg(long, env = "FLOTILLA_IMAGE", value_name = "FILE")]
    image: Vec<PathBuf>,
    /// The system prompt
    #[arg(long, env = "FLOTILLA_SYSTEM", alias = "system-prompt", allow_hyphen_values = true)]
    system: Option<String>,
    /// 0 always takes the likeliest token [default: the model's]
    #[arg(long, env = "FLOTILLA_TEMPERATURE", value_parser = finite)]
    temperature: Option<f64>,
    /// Sample from the likeliest tokens that make up this share [default: the model's]
    #[arg(long, env = "FLOTILLA_TOP_P", value_parser = finite)]
    top_p: Option<f64>,
    /// The longest answer, in tokens
    #[arg(long, env = "FLOTILLA_MAX_TOKENS")]
    max_tokens: Option<u32>,
    /// Makes sampling repeatable
    #[arg(long, env = "FLOTILLA_SEED")]
    seed: Option<i64>,
}

fn finite(text: &str) -> Result<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).context("it must be a number")
}

pub async fn run(args: Args) -> Result<()> {
    let options = [
        ("temperature", json!(args.temperature)),
        ("top_p", json!(args.top_p)),
        ("max_tokens", json!(args.max_tokens)),
        ("seed", json!(args.seed)),
    ];
    let options = options.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.to_owned(), value));
    let pictures = args.image.iter().map(|name| picture::part(name)).collect::<Result<_>>()?;
    let mut chat = Chat::new(Client::connect(args.server).await?, args.system, options.collect(), io::stdout());
    chat.hide_controls = io::stdout().is_terminal();
    chat.pictures = pictures;

    let outcome = match args.message {
        Some(message) => chat.turn(&message, std::future::pending()).await,
        None if io::stdin().is_terminal() => chat.interact(Input::spawn(io::BufReader::new(io::stdin()))).await,
        None => chat.follow(Input::spawn(io::BufReader::new(io::stdin()))).await,
    };
    // A reader such as `head` has had enough.
    let reader_left =
        |error: &anyhow::Error| error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe);
    outcome.or_else(|error| if reader_left(&error) { Ok(()) } else { Err(error) })
}

enum Entry {
    Message(String),
    Picture(String),
    Clear,
}

/// What the user types. It is read on a thread of its own, because a read of the terminal cannot be cancelled.
struct Input(mpsc::Receiver<io::Result<Vec<u8>>>);

impl Input {
    fn spawn(reader: impl BufRead + Send + 'static) -> Self {
        let (sender, lines) = mpsc::channel(1);
        std::thread::spawn(move || reader.split(b'\n').all(|line| sender.blocking_send(line).is_ok()));
        Self(lines)
    }

    /// None when the user leaves. An empty line is an empty message.
    async fn next(&mut self) -> Result<Option<Entry>> {
        let mut message = String::new();
        while let Some(line) = self.0.recv().await {
            let line = line.context("cannot read standard input")?;
            let line = String::from_utf8_lossy(&line);
            message.push_str(line.trim_start_matches('\u{feff}').trim_end_matches('\r'));
            if !message.ends_with('\\') {
                return Ok(match message.trim() {
                    "/exit" | "/quit" => None,
                    "/clear" => Some(Entry::Clear),
                    line if let Some(name) = line.strip_prefix("/image ") => {
                        Some(Entry::Picture(name.trim().to_owned()))
                    }
                    _ => Some(Entry::Message(message)),
                });
            }
            message.pop();
            message.push('\n');
        }
        Ok((!message.is_empty()).then_some(Entry::Message(message)))
    }
}

struct Chat<W> {
    client: Client,
    options: Map<String, Value>,
    messages: Vec<Value>,
    /// For the next message.
    pictures: Vec<Value>,
    output: W,
    /// A model's text must not steer the terminal.
    hide_controls: bool,
}

impl<W: Write> Chat<W> {
    fn new(client: Client, system: Option<String>, options: Map<String, Value>, output: W) -> Self {
        let messages = system.into_iter().map(|text| json!({"role": "system", "content": text})).collect();
        Self { client, options, messages, pictures: Vec::new(), output, hide_controls: false }
    }

    /// With a person at the keyboard, a failed turn does not end the conversation.
    async fn interact(&mut self, mut input: Input) -> Result<()> {
        eprintln!("Chatting with {}. {HELP}", self.client.model.escape_debug());
        let interrupted = || async { drop(tokio::signal::ctrl_c().await) };
        loop {
            eprint!("\n> ");
            let entry = tokio::select! {
                entry = input.next() => entry?,
                () = interrupted() => None,
            };
            let Some(entry) = entry else {
                eprintln!();
                return Ok(());
            };
            match self.act(entry, interrupted()).await {
                Err(error) if error.is::<io::Error>() => return Err(error),
                Err(error) => eprintln!("error: {error:#}"),
                Ok(()) => {}
            }
        }
    }

    async fn follow(&mut self, mut input: Input) -> Result<()> {
        while let Some(entry) = input.next().await? {
            self.act(entry, std::future::pending()).await?;
        }
        Ok(())
    }

    async fn act(&mut self, entry: Entry, stop: impl Future<Output = ()>) -> Result<()> {
        match entry {
            Entry::Clear => {
                self.messages.retain(|message| message["role"] == "system");
                self.pictures.clear();
            }
            Entry::Picture(name) => self.pictures.push(picture::typed_part(&name)?),
            Entry::Message(text) if text.trim().is_empty() => {}
            Entry::Message(text) => self.turn(&text, stop).await?,
        }
        Ok(())
    }

    /// An answer that `stop` cuts short stays in the conversation as far as it got. A failed turn leaves no trace.
    async fn turn(&mut self, text: &str, stop: impl Future<Output = ()>) -> Result<()> {
        let content = match self.pictures.is_empty() {
            true => json!(text),
            false => self.pictures.drain(..).chain([json!({"type": "text", "text": text})]).collect(),
        };
        self.messages.push(json!({"role": "user", "content": content}));
        let mut answer = String::new();
        let outcome = tokio::select! {
            outcome = self.stream_answer(&mut answer) => outcome,
            () = stop => Ok(Ending::Complete),
        };
        if outcome.is_ok() || !answer.is_empty() {
            writeln!(self.output)?;
        }
        if outcome.inspect_err(|_| drop(self.messages.pop()))? == Ending::OutOfTokens {
            eprintln!("[the answer reached its token limit]");
        }
        self.messages.push(json!({"role": "assistant", "content": answer}));
        Ok(())
    }

    async fn stream_answer(&mut self, answer: &mut String) -> Result<Ending> {
        let mut request = Value::Object(self.options.clone());
        (request["model"], request["messages"]) = (json!(self.client.model), json!(self.messages));
        request["stream"] = json!(true);

        let mut events = self.client.stream("chat/completions", serde_json::to_vec(&request)?).await?;
        let (mut ending, mut has_thought) = (None, false);
        while let Some(event) = events.next().await? {
            let event: Value = serde_json::from_slice(event).context("the server sent an event that is not JSON")?;
            if !event["error"].is_null() {
                bail!("the server failed mid-answer: {}", error_message(&event["error"]));
            }
            let choice = &event["choices"][0];
            let text = choice["delta"]["content"].as_str().unwrap_or_default();
            // Reasoning is shown, with an empty line after it, but is no part of the conversation.
            let thought = ["reasoning_content", "reasoning"].iter().find_map(|name| choice["delta"][name].as_str());
            has_thought |= thought.is_some_and(|thought| !thought.is_empty());
            let gap = if has_thought && answer.is_empty() && !text.is_empty() { "\n\n" } else { "" };
            answer.push_str(text);
            let text = [thought.unwrap_or_default(), gap, text].concat();
            let is_hidden = |letter: char| self.hide_controls && letter.is_control() && !"\n\t".contains(letter);
            self.output.write_all(text.replace(is_hidden, "").as_bytes())?;
            self.output.flush()?;
            if let Some(reason) = choice["finish_reason"].as_str() {
                ending = Some(if reason == "length" { Ending::OutOfTokens } else { Ending::Complete });
            }
        }
        ending.context("the stream ended before the answer did")
    }
}

#[derive(PartialEq, Eq)]
enum Ending {
    Complete,
    OutOfTokens,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::mock;

    /// Answers with the number of messages, unless the last one asks for trouble.
    fn count_messages(request: &Value) -> Vec<Value> {
        let messages = request["messages"].as_array().unwrap();
        let piece = |text: String| json!({"choices": [{"delta": {"content": text}}]});
        let mut events = vec![piece("\u{1b}seen ".to_owned()), piece(messages.len().to_string())];
        match messages.last().unwrap()["content"].as_str().unwrap_or_default() {
            "fail" => events.push(json!({"error": {"message": "a worker died"}})),
            "vanish" => {}
            "think" => {
                events.insert(0, json!({"choices": [{"delta": {"reasoning_content": "Hm", "reasoning": "Hm"}}]}));
                events.push(json!({"choices": [{"delta": {}, "finish_reason": "stop"}]}));
            }
            _ => events.push(json!({"choices": [{"delta": {}, "finish_reason": "stop"}]})),
        }
        events
    }

    #[tokio::test]
    async fn piped_lines_are_the_turns_of_one_conversation() {
        let (client, requests) = mock::serve(count_messages).await;
        let mut chat = Chat::new(client, Some("Be brief.".to_owned()), Map::new(), Vec::new());
        chat.hide_controls = true;
        let typed = "\u{feff}one\r\n\r\ntwo\\\r\nlines\n/clear\nthree\n/exit\nunsent";
        chat.follow(Input::spawn(typed.as_bytes())).await.unwrap();

        assert_eq!(String::from_utf8(chat.output).unwrap(), "seen 2\nseen 4\nseen 2\n");
        let second = &requests.lock().unwrap()[1];
        assert_eq!(second["model"], "first");
        let contents: Vec<_> = second["messages"].as_array().unwrap().iter().map(|turn| &turn["content"]).collect();
        assert_eq!(contents, ["Be brief.", "one", "\u{1b}seen 2", "two\nlines"]);
    }

    #[tokio::test]
    async fn a_picture_goes_with_the_next_message_only() {
        let (client, requests) = mock::serve(count_messages).await;
        let file = tempfile::NamedTempFile::with_suffix(" my photo").unwrap();
        std::fs::write(file.path(), b"GIF89a").unwrap();
        let typed = format!("/image '{}' \nlook\nand now", file.path().display());
        Chat::new(client, None, Map::new(), Vec::new()).follow(Input::spawn(io::Cursor::new(typed))).await.unwrap();

        let messages = &requests.lock().unwrap()[1]["messages"];
        let picture = json!({"type": "image_url", "image_url": {"url": "data:image/gif;base64,R0lGODlh"}});
        assert_eq!(messages[0]["content"], json!([picture, {"type": "text", "text": "look"}]));
        assert_eq!(messages[2]["content"], "and now");
    }

    #[tokio::test]
    async fn reasoning_is_shown_once_and_not_kept() {
        let mut chat = Chat::new(mock::serve(count_messages).await.0, None, Map::new(), Vec::new());
        chat.turn("think", std::future::pending()).await.unwrap();
        assert_eq!(chat.messages[1]["content"], "\u{1b}seen 1");
        assert!(chat.output.starts_with(b"Hm\n\n"), "{:?}", chat.output);
    }

    #[tokio::test]
    async fn a_broken_answer_is_an_error_and_leaves_no_trace() {
        let mut chat = Chat::new(mock::serve(count_messages).await.0, None, Map::new(), Vec::new());
        for (message, cause) in [("fail", "a worker died"), ("vanish", "ended before")] {
            let error = chat.turn(message, std::future::pending()).await.unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
            assert!(chat.messages.is_empty());
        }
    }
}
