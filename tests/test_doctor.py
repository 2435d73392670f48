"""`doctor`, with each of the five set-up mistakes."""

from .support import loopback
from .support.client import KEY, OUTSIDE
from .support.deepseek import Say, call
from .support.harness import ProxyTest, install_script


class Doctor(ProxyTest):
    def doctor(self, *flags, port=0, key=KEY, tunnel="none"):
        arguments = ("doctor", "--port", str(port), "--tunnel", tunnel, *flags)
        status, output = self.run_command(*arguments, DEEPSEEK_API_KEY=key)
        for private in filter(None, (key[-4:], str(self.home))):
            self.assertNotIn(private, output)
        self.assertEqual(status, int("FAIL" in output), output)
        return output

    def test_a_healthy_chain_with_a_real_tool_loop(self):
        install_script(self.home / "bin", "ngrok", "tests.support.tunnel_agent", "ngrok", self.home, "direct")
        proxy = self.launch("--ngrok")
        proxy.wait_for("Base URL: ")
        self.deepseek.will(Say("R1", calls=[call("get_code", "{}")]))
        output = self.doctor(port=proxy.port)
        self.assertEqual([line.split()[0] for line in output.splitlines()[1:-1]], ["ok"] * 11, output)
        self.assertIn("7.50 USD", output)
        self.assertEqual(self.deepseek.reasonings, ["R1"])
        self.assertEqual(proxy.chat(key="sk-the-key-in-cursor", headers=OUTSIDE).status, 200)

    def test_without_a_running_proxy_or_a_key(self):
        self.deepseek.will(Say("R1", calls=[call("get_code", "{}")]))
        self.assertRegex(self.doctor(), r"(?s)not running.*ok +Tool loop")
        self.assertRegex(self.doctor(key=""), r"ok +DeepSeek.*\nskip +API key +set DEEPSEEK_API_KEY")

    def test_a_key_that_does_not_own_the_public_url(self):
        self.chat(key="sk-the-old-key", headers=OUTSIDE)
        self.assertRegex(self.doctor(), r"FAIL +Access .*--reset-access")

    def test_a_bad_ngrok_token(self):
        install_script(self.home / "bin", "ngrok", "tests.support.tunnel_agent", "ngrok", self.home, "4018")
        proxy = self.launch("--ngrok")
        proxy.wait_for("No public URL")
        output = self.doctor(port=proxy.port, key="")
        self.assertRegex(output, r"FAIL +Tunnel .*https://dashboard\.ngrok\.com/")
        self.assertIn("Not checked: Public URL, API key.", output)

    def test_a_wrong_key(self):
        self.assertRegex(self.doctor(key="sk-wrong-key"), r"FAIL +API key.*Check the DeepSeek")

    def test_no_balance_a_wrong_model_no_tunnel_and_a_taken_port(self):
        self.deepseek.has_money = False
        output = self.doctor("--model", "deepseek-v4.1", tunnel="ngrok", port=self.deepseek.port)
        self.assertRegex(output, r"FAIL +Proxy .*already in use")
        self.assertRegex(output, r"FAIL +Tunnel .*ngrok.com/download")
        self.assertRegex(output, r"FAIL +Balance .*Top up")
        self.assertRegex(output, r"FAIL +Model .*Use one of: deepseek-flash")

    def test_a_wrong_base_url(self):
        port = self.client.port
        for url, words in (
            (f"http://localhost:{port}/v1", "refuse a private address"),
            (f"http://localhost:{port}/v1/chat/completions", f"Use http://localhost:{port}/v1\n"),
        ):
            self.assertIn(words, self.doctor("--url", url, port=port, key=""))

    def test_a_public_url_that_leads_elsewhere(self):
        offline = loopback.Server(lambda handler: handler.reply(404, b"", {"ngrok-error-code": "ERR_NGROK_3200"}))
        another = loopback.Server(lambda handler: handler.reply(200, {"run_id": "another"}))
        for server, words in ((offline, "No ngrok agent serves this URL"), (another, "leads to another proxy")):
            self.addCleanup(server.close)
            self.assertIn(words, self.doctor("--ngrok-url", server.url, port=self.client.port, key=""))

    def test_a_bad_setting(self):
        self.assertRegex(self.doctor("--thinking", "maybe"), r"FAIL +Settings .*enabled or disabled")
