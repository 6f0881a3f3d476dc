// Starts `rewritelang lsp` for .rw files.
const { workspace } = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

exports.activate = () => {
  const command = workspace.getConfiguration("rewritelang").get("command");
  client = new LanguageClient(
    "rewritelang",
    { command, args: ["lsp"] },
    { documentSelector: [{ language: "rewritelang" }] },
  );
  return client.start();
};

exports.deactivate = () => (client?.isRunning() ? client.stop() : undefined);
