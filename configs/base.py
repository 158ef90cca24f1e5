"""Every config key, with its default and its meaning. A recipe starts from this and changes what it needs."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.run_dir = "runs/default"  # where a run keeps its files; running again resumes it
    config.seed = 0  # decides the order of the data, and the weights when training from scratch
    config.platform = ""  # JAX's, such as cpu, cuda or tpu; empty takes the best that there is

    model = config.model = ConfigDict()
    model.source = ""  # a hub id (ORG/NAME[@REVISION]), a Hugging Face folder, a run folder or a converted folder
    model.preset = ""  # a name in configs/presets.py: for training from scratch, or planning without the source
    model.fields = {}  # changes to the preset's config.json, such as {"num_hidden_layers": 4}
    model.dtype = "auto"  # of the arithmetic: float32, bfloat16, float16; auto is float32 on CPU, else bfloat16
    model.param_dtype = "auto"  # of the weights; auto is float32 in training, and as stored in conversion
    model.dropout = "auto"  # train with the dropout and router jitter of its config.json: on, off; auto is as in TRL
    model.attention = "auto"  # flash (TPU), triton (GPU), cudnn, blockwise or reference; auto goes by the platform
    model.block_q = 0  # queries in a block of the attention kernel; 0 leaves it to the kernel
    model.block_k = 0  # keys in a block of the attention kernel; 0 leaves it to the kernel
    model.matmul = "auto"  # for experts and quantized weights: triton, or xla; auto is triton on a GPU
    model.tiles = {}  # Triton kernel -> (m, n, k, warps, stages), in place of the table in kernels/gpu.py
    model.remat = "auto"  # what backward recomputes: none, minimal, keep_attention, full; auto is full off CPU
    model.offload = False  # keep what model.remat saves, and each layer's input, in host memory
    model.head_chunk = 4096  # the most vocabulary entries whose logits exist at a time
    model.mlp_chunk = 0  # tokens that a device puts through a feed-forward layer at a time; 0 for all

    tokenizer = config.tokenizer = ConfigDict()
    tokenizer.source = ""  # a hub id, a folder or a SentencePiece .model file; empty takes the model's
    tokenizer.train_vocab = 0  # train a SentencePiece tokenizer of this size on data.train, where there is no source
    tokenizer.chat_template = ""  # a Jinja file that replaces the tokenizer's chat template
    tokenizer.add_tokens = []  # texts that a new run makes single tokens, with rows that train, also under LoRA

    data = config.data = ConfigDict(type_safe=False)  # so that it may hold rows and functions
    data.train = ""  # a file, folder, glob, URL, hub data set or tfds:NAME
    data.mixture = []  # in place of data.train: dicts of source, weight, limit, split, columns, filter and map
    data.eval = ""  # the same, for held-out rows; empty for none
    data.eval_share = 0.0  # in place of data.eval: the share of the training rows that is held out, such as 0.05
    data.train_split = "train"  # the split of data.train, or a slice such as train[:90%]
    data.eval_split = "test"  # the split of data.eval, or a slice such as train[90%:]
    data.encoding = ""  # the code page of text files that are not Unicode, such as cp1251; empty takes Windows-1252
    data.columns = {}  # our column name -> the data's, such as {"prompt": "question"}
    data.ignore_columns = ""  # columns to leave out although they hold content, such as notes,hint
    data.format = ""  # a function from a row to a row in one of our forms
    data.tokenize = ""  # a function from a row and the tokenizer to a row of token ids
    data.edit = ""  # a function from a training step's examples, and the steps before it, to as many examples
    data.max_length = 1024  # tokens in one sequence
    data.shuffle = True  # a new order in every epoch
    data.separator = ""  # what divides a text file into documents, such as \n\n; empty reads it as one
    data.stream_bytes = 32_000_000  # a source with more than this is streamed, and not loaded; 0 streams all
    data.shuffle_tokens = 1_000_000  # the window within which a stream's examples are shuffled
    data.max_row_bytes = 16_000_000  # a larger row, or line of a batch job's input, is refused
    data.keep = "start"  # the part of a longer sequence that is kept: start or end
    data.chat_template = True  # put plain-string prompts through the chat template, where there is one
    data.chat_template_kwargs = {}  # the template's variables in training, such as {"enable_thinking": True}
    data.train_on = "assistant"  # the tokens that SFT trains: assistant or all
    data.share_prefixes = True  # compute a common beginning once; changes speed, never the loss

    objective = config.objective = ConfigDict(type_safe=False)
    objective.name = "sft"  # pretrain, sft, dpo, orpo, reward, distill, grpo, video; or a function that builds one
    objective.loss = "auto"  # dpo: sigmoid, ipo, hinge; distill: forward_kl, reverse_kl, jsd; grpo: dapo, grpo, dr_grpo
    objective.beta = 0.1  # how strongly DPO and GRPO hold to the reference; in ORPO, the odds ratio's weight
    objective.label_smoothing = 0.0  # of a target, spread over the vocabulary; in DPO, of pairs taken as flipped
    objective.z_loss = 0.0  # the weight of the squared logarithm of the softmax's normalizer
    objective.reference = ""  # the reference model's source; empty takes the starting model
    objective.precompute_reference = False  # DPO: score the data once, so that no second model stays in memory
    objective.train_prompt = True  # ORPO: the likelihood term covers the prompt too, as TRL's does
    objective.margin = 0.0  # reward: by how much the chosen answer should win; a row's `margin` is added
    objective.centering = 0.0  # reward: the weight of a term that keeps the scores near zero
    objective.teacher = ""  # distill: the teacher's source
    objective.teacher_preset = ""  # distill: a preset that stands in for it in a plan
    objective.teacher_dtype = "auto"  # distill: of its weights and arithmetic; auto is model.dtype
    objective.teacher_quant = "none"  # distill: how its weights are held, as in quant.weights
    objective.temperature = 1.0  # distill: divides both models' logits in the divergence
    objective.alpha = 1.0  # distill: the divergence's share of the loss; the rest is the data's own likelihood
    objective.on_policy = False  # distill: train on the student's own answers to the data's prompts
    objective.rewards = []  # GRPO: functions, names of shipped ones, or dicts of function or model, weight, arguments
    objective.group_size = 8  # GRPO: completions for each prompt
    objective.clip_low = 0.2  # GRPO: a probability's ratio to that at the rollout is clipped below at 1 minus this
    objective.clip_high = 0.2  # GRPO: and above at 1 plus this
    objective.updates = 1  # GRPO: optimizer updates in a step, all on the step's one rollout
    objective.scale_rewards = "auto"  # GRPO: divide by the deviation in the group, batch or none; auto suits the loss
    objective.mask_truncated = False  # GRPO: do not train on completions that were cut off

    video = config.video = ConfigDict()  # for objective.name=video
    video.codes = 512  # the size of the frame tokenizer's codebook, fitted here or from outside
    video.frame_codes = 0  # in a frame of an outside tokenizer; 0 fits a tokenizer on the data's video files
    video.size = 64  # the fitted tokenizer's frames are scaled and cut to squares of this many pixels a side
    video.patch = 8  # pixels on a side of the square that one of its codes stands for
    video.fps = 4.0  # frames that it takes from a second of a file
    video.frames = 12  # how many of a clip's first frames are used
    video.text_weight = 0.5  # of the mean loss of the text's tokens
    video.vision_weight = 0.5  # of the mean loss of the codes
    video.caption_dropout = 0.1  # the share of rows that lose their caption, which guidance needs
    video.caption_last = 0.0  # the share whose caption follows the clip, which teaches describing it

    moe = config.moe = ConfigDict()  # for models with experts; these terms are minimised with `loss`, and logged apart
    moe.balance_weight = 0.001  # of the load-balancing loss
    moe.z_weight = 0.0  # of the router's z loss

    # A pattern is a comma-separated list of regular expressions, for our names of weights or the checkpoint's.
    lora = config.lora = ConfigDict(type_safe=False)  # so that a recipe may give patterns as a list
    lora.rank = 0  # 0 trains all weights
    lora.alpha = 16.0  # the adapter's output is multiplied by alpha / rank
    lora.stabilized = False  # by alpha / √rank instead
    lora.dropout = 0.0  # on the adapter's input
    lora.targets = ""  # a pattern, such as q_proj,v_proj; empty for every dense layer in the blocks but the routers
    lora.train = ""  # a pattern for modules that train in full beside the adapter, such as embed,norm

    quant = config.quant = ConfigDict(type_safe=False)
    quant.weights = "none"  # how frozen and served weights are held: int8, int6, int4, nf4, fp8; none is as stored
    quant.block = 64  # inputs that share a scale
    quant.nested = False  # quantize the scales too
    quant.int8_activations = False  # multiply int8 weights by activations that are rounded to int8 too
    quant.skip = "embed,positions,head,router,shared_gate"  # a pattern for the matrices that are left alone
    quant.kv_cache = "none"  # int8 or fp8
    quant.train_bits = "none"  # the arithmetic of dense layers in training: int8, int6, int4 or fp8
    quant.train_for = "none"  # a format that the weights multiply in while they train, for a later quant.weights

    prune = config.prune = ConfigDict(type_safe=False)
    prune.sparsity = 0.0  # the share of each matrix, smallest first, that becomes zero and stays so
    prune.pattern = ""  # N:M keeps N of every M neighbouring inputs, in place of prune.sparsity
    prune.targets = ""  # a pattern; empty for every dense layer in the blocks but the routers
    prune.start = 0  # in training, the number of steps before pruning begins
    prune.end = 0  # and before it reaches its sparsity, on a cubic curve; 0 prunes at one stroke
    prune.every = 10  # steps between prunings on that curve
    prune.format = "none"  # serve the targets from a sparse format: bcoo, bcsr, coo or csr

    optimizer = config.optimizer = ConfigDict(type_safe=False)  # so that the schedule may be a function
    optimizer.name = "adamw"  # adamw, adafactor, lion, rmsprop, sgd or muon
    optimizer.arguments = {}  # more arguments for that function of Optax's, such as {"momentum": 0.9}
    optimizer.momentum_dtype = "auto"  # float32 or bfloat16; auto is the weights' dtype
    optimizer.learning_rate = 2e-5  # the peak rate
    optimizer.schedule = "constant"  # after warm-up: constant, linear, cosine, wsd; or a function of the updates made
    optimizer.final_rate = 0.0  # where a decay ends
    optimizer.decay_steps = 0  # how long it takes; 0 is to the last step, and for wsd the last tenth
    optimizer.warmup_steps = 0.0  # steps over which the rate rises from zero; below 1, that share of the run
    optimizer.weight_decay = 0.0  # decoupled
    optimizer.decayed = ""  # a pattern for the weights that decay; empty for all but norms and biases
    optimizer.clip_norm = 1.0  # the largest global gradient norm; 0 for no clipping
    optimizer.b1 = 0.9  # Adam's decay of the mean
    optimizer.b2 = 0.999  # Adam's decay of the variance
    optimizer.eps = 1e-8  # added to Adam's denominator
    optimizer.offload = False  # keep the optimizer's state in host memory between updates

    train = config.train = ConfigDict()
    train.steps = 0  # optimizer steps, repeating the data as needed; 0 goes by train.epochs
    train.epochs = 1.0  # passes over the data
    train.time_limit = ""  # such as 2h30m: save and stop once the command has run this long
    train.start_step = 0  # a new run begins as if this many steps were done, in its data and its schedule
    train.freeze = ""  # a pattern for weights that do not train, such as embed,layers.[0-3]
    train.loss_scale = 256.0  # where float16's loss scale starts; it halves on an overflow, and doubles after a while
    train.batch_size = 8  # examples (pairs in DPO, prompts in GRPO) per optimizer step, over all devices
    train.microbatch_tokens = 2048  # tokens per data-parallel shard at a time; raised if one example needs more
    train.shapes = 3  # batch shapes fitted to the data: more waste less on padding, and each costs a compilation
    train.pipeline_rows = 0  # rows that follow each other through mesh.stage in a microbatch; 0 is twice the stages
    train.emulate = ""  # a chip, such as v6e or h100: CPUs take its dtype, remat and kernels, which they interpret
    train.max_skipped = 3  # steps that are not finite are skipped; this many in a row stop the run

    evaluation = config.eval = ConfigDict()
    evaluation.every = 0  # steps between evaluations on data.eval; there is always one before and one after
    evaluation.batch_size = 0  # 0 is train.batch_size
    evaluation.steps = 0  # the most batches in one evaluation; 0 for all of data.eval
    evaluation.only = False  # evaluate the latest checkpoint, or the source, and do not train

    checkpoint = config.checkpoint = ConfigDict()
    checkpoint.every = 500  # steps between checkpoints; 0 for none on the way
    checkpoint.keep = 2  # how many of the latest stay; 0 keeps all
    checkpoint.best = ""  # keep instead the latest and those lowest in this metric: eval_loss; or highest: -accuracy
    checkpoint.optimizer = True  # without its state a checkpoint is a third the size, and a resume is not exact
    checkpoint.last = True  # save the last step

    log = config.log = ConfigDict()
    log.every = 1  # steps between lines of metrics
    log.display = "auto"  # bar, json, text or none; auto is bar on a terminal, text in a notebook, else json
    log.shown = ""  # the metrics in the bar or the text, such as loss,mfu; empty takes the objective's choice
    log.lean = False  # leave out accuracy, each layer's gradient norm, FLOPs and memory
    log.all_hosts = False  # every process logs, and not only the first
    log.histograms = ""  # a pattern for the trained weights whose distribution is logged
    log.histogram_every = 100  # steps between histograms
    log.completions = 4  # of each logged step's rollout, how many go to completions.jsonl
    log.profile = ""  # steps to trace, such as 10-12

    wandb = config.wandb = ConfigDict()
    wandb.project = ""  # log to this project of Weights & Biases; empty for none
    wandb.entity = ""  # the team or user; empty takes the account's
    wandb.name = ""  # of the run; empty takes the folder's

    sampling = config.sampling = ConfigDict()  # for requests that give none, and for rollouts in training
    sampling.max_tokens = 256  # the longest output; 0 goes on to serve.max_length
    sampling.temperature = 1.0  # 0 is greedy

    serve = config.serve = ConfigDict()
    serve.backend = "jax"  # jax, or torch: transformers' model, for architectures that this project lacks
    serve.adapters = {}  # name -> an adapter for the same base, which a request chooses with its `model`
    serve.max_length = 0  # tokens of prompt and output together; 0 takes the model's, or what the cache holds if less
    serve.max_sequences = 0  # requests that run at a time; 0 is 32 on CPU, else 256
    serve.step_tokens = 0  # tokens in one step, prefill chunks and decodes together; 0 is 256 on CPU, else 2048
    serve.page_size = 16  # tokens in a page of the KV cache
    serve.cache_bytes = 0  # of the KV cache, per device; 0 goes by serve.cache_fraction, and on CPU is at most 1 GiB
    serve.cache_fraction = 0.8  # of the device memory that the weights leave
    serve.cache_dtype = "auto"  # float32, bfloat16 or float16; auto is model.dtype
    serve.prefix_cache = True  # reuse the pages of prompts that begin alike
    serve.draft_tokens = 0  # speculative decoding: tokens guessed a step, by looking the last ones up in the text
    serve.max_queue = 1024  # sequences that the HTTP server holds, running or waiting; beyond that it answers 429
    serve.max_body_bytes = 4_000_000  # of an HTTP request; beyond that the server answers 413

    mesh = config.mesh = ConfigDict()  # one size may be -1, which takes the devices that are left
    mesh.data = 1  # splits the batch
    mesh.fsdp = -1  # splits the batch, the weights and the optimizer state
    mesh.tensor = 1  # splits heads, MLP units and the vocabulary
    mesh.context = 1  # splits each row's tokens, with ring attention, and the weights as fsdp does
    mesh.expert = 1  # splits the experts, and everything else as fsdp does
    mesh.stage = 1  # splits the layers into a pipeline, and the vocabulary
    mesh.rules = {}  # changes to the table in sharding.py, such as {"embed": ("data", "fsdp")} or embed=data+fsdp

    return config.lock()
